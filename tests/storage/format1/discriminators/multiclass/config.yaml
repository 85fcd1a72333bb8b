seed: 0
method: multiclass
train:
  steps: 300
  hidden: [5]
ignore: []
