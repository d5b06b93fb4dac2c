"""This package says where routed experts live and run."""
