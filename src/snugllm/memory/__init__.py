"""Tensors that last as long as the model: where they come from, and what fills them."""
