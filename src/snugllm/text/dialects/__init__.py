"""This package says how each family writes reasoning and tool calls. Prompts, parsers and grammars all follow it."""
