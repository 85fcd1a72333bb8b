"""The entry point of `python -m ddre_cli`."""

from ddre_cli.cli.app import main

main()
