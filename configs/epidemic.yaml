# sbi: an epidemic's rates from its weekly cases, with a simulator in NumPy
# The observation was simulated with transmission 1.1 and recovery 0.45.
parameters:
  transmission: LogNormal(0, 0.4)
  recovery: Beta(4, 4)
simulator: simulators.py:simulate_epidemic
observations:
  cases: [[14, 19, 30, 50, 64, 104, 135, 202, 217, 248, 220, 154]]
