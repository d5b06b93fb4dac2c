"""These operations serve the residuals that are more than one plain sum."""
