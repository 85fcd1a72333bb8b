"""The discriminators. Each module defines a `base.Discriminator`, which `ddre_cli.plugins` registers by name."""
