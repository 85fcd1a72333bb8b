seed: 0
method: auto
train:
  hidden: [4]
ignore: []
