"""The processes that share a model, and the links between them."""
