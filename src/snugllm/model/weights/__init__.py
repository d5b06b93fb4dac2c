"""A rank's parameters, and how a checkpoint's tensors fill them."""
