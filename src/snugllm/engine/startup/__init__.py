"""This package leads from a model's name to a running engine."""
