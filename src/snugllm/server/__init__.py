"""The OpenAI-compatible HTTP server. Its process never touches the GPU."""
