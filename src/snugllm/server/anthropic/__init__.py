"""This is Anthropic's Messages API."""
