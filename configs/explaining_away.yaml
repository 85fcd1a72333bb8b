# elbo: an implicit q for every y at once, in Huszár's (2017) explaining-away model
target:
  type: model
  parameters:
    x: {prior: "Normal(0, sqrt(2))", shape: [2]}
  observed:
    y: Exponential(1 / (3 + sum(maximum(x, 0) ** 3)))
given:
  y: [0, 5, 8, 12, 50]
family: implicit
contrast: prior
