# elbo: the partition function of a critical 16 x 16 Ising model on a torus; the true log Z is 238.647
target:
  type: density
  variables:
    s: {shape: [16, 16], values: [-1, 1]}
  log_density: 0.4407 * sum(s * roll(s, 1, 0) + s * roll(s, 1, 1))
