"""Variational families and their training. Each family is a `base.Family`, which `ddre_cli.plugins` registers."""
