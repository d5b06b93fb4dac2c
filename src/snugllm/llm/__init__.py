"""The Python API runs an engine in the caller's process."""

from snugllm.llm.api import LLM

__all__ = ["LLM"]
