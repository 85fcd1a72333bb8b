seed: 0
family: mean_field
train: {steps: 100}
target:
  type: model
  parameters:
    m: {prior: 'Mixture(Categorical([0.5, 0.5]), [Uniform(4, 6), Uniform(0, 10)])', ordered: false}
    top: {prior: 'Uniform(m, m + 1)', ordered: false}
  observed: {}
  levels: {}
  drop_missing: []
