"""The result of a command: its status, metrics and checks."""
