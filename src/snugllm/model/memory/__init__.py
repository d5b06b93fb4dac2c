"""Memory that lasts as long as the model."""
