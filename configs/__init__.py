"""The bundled examples. Installed, this directory is the package `ddre_cli.examples`."""
