"""These operations sample tokens from logits, and score them."""
