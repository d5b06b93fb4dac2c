"""This package runs chat templates, and makes up for what they leave out of a conversation."""
