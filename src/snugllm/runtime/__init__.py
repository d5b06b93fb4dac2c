"""Carries out a plan: loads weights, captures graphs and runs steps."""
