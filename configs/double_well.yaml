# elbo: the partition function of a tilted double well, exp(-E)
target:
  type: density
  variables:
    x: {shape: [2]}
  log_density: -(x[0] ** 4 - 4 * x[0] ** 2 + 0.3 * x[0] + 2 * (x[1] - x[0] / 2) ** 2)
