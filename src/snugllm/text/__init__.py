"""Text to tokens and back: chat templates, grammars, detokenising, and parsing calls and reasoning."""
