"""The command-line interface: parse options, run a command, and print its result."""
