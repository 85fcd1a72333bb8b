# compare: the default estimator, an MLP and uLSIF on two Gaussians
base: gauss.yaml
variants:
  default: {method: auto}
  network: {method: mlp}
  classical: {method: ulsif}
seeds: [0, 1, 2]
