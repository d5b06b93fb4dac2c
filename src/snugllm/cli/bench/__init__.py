"""Measuring an engine, and the floor that its machine sets."""
