"""These operations keep a state of a fixed size for each request, in place of its keys and values."""
