seed: 0
family: auto
train: {steps: 300}
target:
  type: model
  data:
    w: [1.0, 0.5]
  parameters:
    x:
      prior: Normal(0, 1)
      shape: [2]
      ordered: false
  observed: {y: 'Normal(sum(w * x), s)'}
  levels: {}
  drop_missing: []
given:
  y: [-3, -0.5, 0, 4]
  s: [1, 0.5, 2, 0.7]
