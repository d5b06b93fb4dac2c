"""Ranks are the processes that share a model. This package starts them and links them."""
