"""The streams that families join their blocks with."""
