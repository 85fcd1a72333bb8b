"""The expression language of configs: its parser, interpreter and allowlist."""
