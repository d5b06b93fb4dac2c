"""This package holds the parts of `text/tokenizer.py`, and turns tokens back into text one at a time."""
