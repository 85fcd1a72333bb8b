seed: 0
method: telescoping
train:
  steps: 300
  hidden: [5]
ignore: []
