# ratio: two samples that never overlap, with a true KL of 200
q: {type: normal, loc: -1.0, scale: 0.08}
p: {type: normal, loc: 2.0, scale: 0.15}
