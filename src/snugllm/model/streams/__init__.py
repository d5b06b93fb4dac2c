"""Families join their blocks with these streams."""
