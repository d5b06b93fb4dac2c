"""The parts from which `text/grammar.py` writes a grammar: schemas, patterns, calls, and the limits on them."""
