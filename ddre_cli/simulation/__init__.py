"""Inference from simulations: learned densities, the discriminators that correct them, and their checks."""
