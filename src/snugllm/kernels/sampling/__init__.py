"""Choosing tokens from logits, and scoring them."""
