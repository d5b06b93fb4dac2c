"""This package holds the memory that lasts as long as the model."""
