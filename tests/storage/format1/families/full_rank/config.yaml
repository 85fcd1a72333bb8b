seed: 0
family: full_rank
train: {steps: 100}
target:
  type: model
  data: {y: 1.5}
  parameters:
    scale: {prior: 'Gamma(3, 2)', ordered: false}
    share: {prior: 'Uniform([0, 1], [1, 4])', ordered: false}
    below: {prior: 'TruncatedNormal(0, 1, high=1)', ordered: false}
    cuts:
      prior: Normal(0, 1)
      shape: [2]
      ordered: true
    rates:
      prior: Gamma(4, 2)
      shape: [2]
      ordered: true
    shares:
      prior: Beta(3, 3)
      shape: [2]
      ordered: true
    losses:
      prior: TruncatedNormal(-2, 1, high=0)
      shape: [2]
      ordered: true
  observed: {y: 'Normal(sum(share) + below + sum(cuts), scale)'}
  levels: {}
  drop_missing: []
