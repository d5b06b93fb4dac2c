"""Timing each launch's tiles, so that the planner can take the winners."""
