"""This package times each launch's tiles, so that the planner can take the winners."""
