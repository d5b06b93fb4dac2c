"""These scripts are for people who work on Snug."""
