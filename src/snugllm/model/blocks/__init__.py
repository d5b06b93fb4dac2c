"""Families compose their layers from these blocks."""
