"""Compression makes one key of each group of tokens, for an indexer to score or for attention to read."""
