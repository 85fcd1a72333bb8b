seed: 0
method: auto
train: {}
x: ['x.x[0]']
y: ['y.x[0]']
