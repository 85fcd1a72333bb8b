seed: 0
method: additive
train: {}
ignore: []
