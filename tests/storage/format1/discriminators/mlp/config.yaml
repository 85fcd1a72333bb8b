seed: 0
method: mlp
train:
  steps: 300
  hidden: [5]
ignore: []
