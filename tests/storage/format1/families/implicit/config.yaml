seed: 0
family: implicit
train: {steps: 50}
target:
  type: density
  variables:
    x:
      shape: []
    z:
      shape: []
  log_density: '-(x ** 2 - 2) ** 2 - (z ** 2 - 2) ** 2'
