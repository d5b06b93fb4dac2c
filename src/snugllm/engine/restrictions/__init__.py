"""Masks keep answers to `min_tokens`, `allowed_token_ids`, `bad_words` and a thinking budget."""
