"""This package measures an engine, and the floor that its machine sets."""
