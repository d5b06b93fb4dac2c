"""The snug command."""
