seed: 0
method: posterior
train: {}
ignore: []
