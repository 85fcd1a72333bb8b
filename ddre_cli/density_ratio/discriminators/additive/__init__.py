"""Sparse logistic regression on smooth curves, steps, categories and their products."""
