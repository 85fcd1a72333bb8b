seed: 0
method: autoregressive
train: {}
ignore: []
