"""Readers of the config fields that several families share."""
