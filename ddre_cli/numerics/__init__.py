"""Numerical code that the estimators share: the logistic loss, the MLP, mixtures and the training loop."""
