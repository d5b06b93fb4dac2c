"""This is OpenAI's Responses API."""
