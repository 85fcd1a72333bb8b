seed: 0
method: ulsif
train: {}
ignore: []
