"""These are the parts of `tools.compare_commits`."""
