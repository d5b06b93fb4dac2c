"""The building blocks of a transformer."""
