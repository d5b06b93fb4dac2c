"""One file an operation: its Triton source, tile candidates and torch reference."""
