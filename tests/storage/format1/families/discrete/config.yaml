seed: 0
family: full_rank
train: {steps: 100}
target:
  type: model
  data: '../rows.csv'
  parameters:
    m: {prior: 'Normal(0, 1)', by: site, ordered: false}
    top: {prior: 'Gamma(4, 2)', ordered: false}
    b: {prior: 'Uniform(0, top)', ordered: false}
    k: {prior: Bernoulli(0.3), ordered: false}
    j: {prior: 'DiscreteUniform(0, 2)', ordered: false}
  observed: {y: 'Normal(m[site] + b * x + k * dose + 0.2 * j, 1)'}
  levels:
    dose: [low, high]
  drop_missing: [x]
