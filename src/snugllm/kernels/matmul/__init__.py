"""These operations multiply by a dense matrix, in any codec."""
