"""Parsing and validation of YAML configs into frozen objects. Nothing here imports JAX."""
