"""Frozen data that the other packages exchange. No torch."""
