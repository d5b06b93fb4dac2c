"""This package is the `snug` command."""
