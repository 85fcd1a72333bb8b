seed: 0
family: implicit
train:
  steps: 400
  hidden: [8]
sample_count: 5
target: {n: 10000, dim: 2, type: banana, curvature: 1.0}
