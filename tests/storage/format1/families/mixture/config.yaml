seed: 0
family: mixture
train: {steps: 100}
target:
  type: density
  variables:
    x:
      shape: []
    z:
      shape: []
      upper: 3.0
  log_density: logaddexp(-(x + 3) ** 2 - (z - x / 2) ** 2, -(x - 3) ** 2 / 2 - z ** 2)
