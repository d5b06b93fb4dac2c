"""This package holds a rank's parameters, and fills them from a checkpoint's tensors."""
