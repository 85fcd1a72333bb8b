"""The commands: their registry, their common execution path, and each one's runner."""
