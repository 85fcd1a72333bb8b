# elbo: the eight schools in their centered form, whose log Z is -31.311
# Data: Rubin (1981).
target:
  type: model
  data:
    effect: [28, 8, -3, 7, -1, 1, 18, 12]
    error: [15, 10, 16, 11, 9, 11, 10, 18]
  parameters:
    mu: Normal(0, 5)
    tau: HalfCauchy(5)
    theta: {prior: "Normal(mu, tau)", shape: [8]}
  observed:
    effect: Normal(theta, error)
