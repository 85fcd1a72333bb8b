"""Density ratios, divergences and mutual information from samples. These modules take and return arrays."""
