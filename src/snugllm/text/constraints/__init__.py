"""This package holds the parts from which `text/grammar.py` writes a grammar: schemas, patterns, calls and limits."""
