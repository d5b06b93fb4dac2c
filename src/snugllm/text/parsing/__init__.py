"""This package splits an answer into reasoning, content and tool calls as it streams. Start at `parser.py`."""
