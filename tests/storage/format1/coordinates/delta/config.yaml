seed: 0
family: mean_field
train: {steps: 100}
target:
  type: model
  parameters:
    m: {prior: 'Normal(0, 1)', ordered: false}
    d: {prior: Delta(2.0), ordered: false}
    k: {prior: Bernoulli(0.4), ordered: false}
  observed: {}
  levels: {}
  drop_missing: []
