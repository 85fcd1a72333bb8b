"""The run directory and its file format."""
