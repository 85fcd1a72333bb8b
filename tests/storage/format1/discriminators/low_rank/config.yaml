seed: 0
method: auto
train: {}
ignore: []
