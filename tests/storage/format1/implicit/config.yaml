seed: 0
family: implicit
train:
  steps: 100
  hidden: [8]
target:
  type: model
  parameters:
    s: {prior: 'Gamma(20, 20)', ordered: false}
    x: {prior: 'Normal(0, 1)', ordered: false}
  observed: {y: 'Normal(x, s)'}
  levels: {}
  drop_missing: []
given:
  y: [0, 2]
