seed: 0
method: gaussian
train: {}
ignore: []
