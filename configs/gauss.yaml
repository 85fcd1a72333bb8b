# ratio: two Gaussians, whose true KL is known
q: {type: normal, loc: 1.0, scale: 0.7, n: 10000}
p: {type: normal, loc: 0.0, scale: 1.2, n: 10000}
method: auto
seed: 0
