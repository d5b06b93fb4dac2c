"""This package reads the process's surroundings, and speaks to its user."""
