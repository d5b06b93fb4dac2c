"""This is OpenAI's API, with the fields that vLLM's clients add."""
