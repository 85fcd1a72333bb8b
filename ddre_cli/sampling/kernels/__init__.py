"""Markov kernels that advance many chains at once."""
