"""A codec is one layout of weights in memory, with the code that decodes it."""
