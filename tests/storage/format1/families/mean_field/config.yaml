seed: 0
family: mean_field
train: {steps: 100}
