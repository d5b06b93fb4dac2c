"""Trace the program, choose backends and tiles, and add up memory, before any weight is read."""
