"""This is the HTTP server, for OpenAI's and Anthropic's clients. Its process never touches the GPU."""
