"""Reading and writing tables. Nothing here imports JAX."""
