seed: 0
family: full_rank
train: {}
target:
  type: model
  data: {y: 1}
  parameters:
    s: {prior: 'Gamma(20, 20)', ordered: false}
    x: {prior: 'Normal(0, 1)', ordered: false}
  observed: {y: 'Normal(x, s)'}
  levels: {}
  drop_missing: []
