"""Where routed experts live and run."""
