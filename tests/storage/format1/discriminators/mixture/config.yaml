seed: 0
method: mixture
train: {}
ignore: []
