seed: 0
family: mean_field
train: {steps: 100}
target:
  type: model
  data: {y: 3}
  parameters:
    h: {prior: 'HurdleGamma(0.5, 2, 1)', ordered: false}
    s: {prior: 'Dirichlet([2, 3, 4])', ordered: false}
    o:
      prior: Gamma(3, 1)
      shape: [2]
      ordered: true
    z: {prior: 'ZeroInflatedDistribution(DiscreteUniform(1, 3), gate=0.3)', ordered: false}
    j: {prior: 'Mixture(Categorical([0.5, 0.5]), [DiscreteUniform(1, 2), DiscreteUniform(0, 5)])', ordered: false}
    k: {prior: Bernoulli(0.4), ordered: false}
  observed: {y: 'Mixture(Categorical([0.1, 0.9]), [Uniform(0, 10), Uniform(0, 0.2 + 2 * k)])'}
  levels: {}
  drop_missing: []
