seed: 0
family: flow
train: {steps: 100}
target:
  type: density
  variables:
    v:
      shape: []
    x:
      shape: [2]
  log_density: '-v ** 2 / 2 - sum((x - v ** 2 / 2) ** 2) * exp(-v) / 2 - v'
