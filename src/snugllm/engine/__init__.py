"""This package has the loop that turns jobs into tokens, and all that starts and serves it."""
