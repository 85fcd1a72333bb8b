# sbi: a posterior of two crescents, with a simulator in JAX
parameters:
  theta: {prior: "Uniform(-1, 1)", shape: [2]}
simulator: simulators.py:simulate_two_moons
observations:
  x: [[0, 0], [-0.4, 0.3]]
