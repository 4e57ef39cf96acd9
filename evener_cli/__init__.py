"""This package is the `evener` command."""
