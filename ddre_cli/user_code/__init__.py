"""Loading and isolation of the user's Python files, and their execution in other processes."""
