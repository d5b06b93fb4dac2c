"""Snug serves mixture-of-experts models on the hardware at hand. If the plan says it fits, it runs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from snugllm.spec.errors import BadInputError, DoesNotFitError, NotFiniteError, SnugError
from snugllm.spec.sampling import SamplingParams, StructuredOutputsParams
from snugllm.spec.version import __version__

if TYPE_CHECKING:
    from snugllm.compat.engine_args import EngineArgs
    from snugllm.llm import LLM
    from snugllm.llm.outputs import CompletionOutput, Logprob, RequestOutput
    from snugllm.llm.prompts import TextPrompt, TokensPrompt

__all__ = [
    "LLM",
    "BadInputError",
    "CompletionOutput",
    "DoesNotFitError",
    "EngineArgs",
    "Logprob",
    "NotFiniteError",
    "RequestOutput",
    "SamplingParams",
    "SnugError",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
]

# The Python API imports torch, which takes seconds that `snug --help` should not wait for.
_LAZY = {
    "LLM": "snugllm.llm",
    "EngineArgs": "snugllm.compat.engine_args",
    **dict.fromkeys(("CompletionOutput", "Logprob", "RequestOutput"), "snugllm.llm.outputs"),
    **dict.fromkeys(("TextPrompt", "TokensPrompt"), "snugllm.llm.prompts"),
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
