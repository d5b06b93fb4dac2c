"""The blocks that families compose their layers from."""
