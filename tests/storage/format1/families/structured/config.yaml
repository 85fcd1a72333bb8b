seed: 0
family: structured
train: {}
sample_count: 5
target:
  type: density
  variables:
    v:
      shape: []
    x:
      shape: [6]
  log_density: '-v ** 2 * 2 - sum(x ** 2) * exp(-v) / 2 - 3 * v + sum(x - exp(x))'
