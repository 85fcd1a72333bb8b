"""Markov kernels, tempering, importance sampling and mode search, on host arrays."""
