# elbo: one flow bounds Z(y) for a density E(x, y); the true log Z(y) is log(pi / y)
target:
  type: density
  variables:
    x: {shape: [2]}
  log_density: -y * (x[0] ** 2 + (x[1] - x[0] ** 2) ** 2)
given:
  y: [0.5, 1, 2, 4]
family: flow
