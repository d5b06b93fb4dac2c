"""A script is followed as bash would follow it, but no program is run and nothing is written."""
