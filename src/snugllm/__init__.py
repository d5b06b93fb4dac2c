"""Snug serves mixture-of-experts models on the hardware at hand. If the plan says it fits, it runs."""

from typing import TYPE_CHECKING, Any

from snugllm.spec.errors import BadInputError, DoesNotFitError, NotFiniteError, SnugError
from snugllm.spec.sampling import SamplingParams, StructuredOutputsParams
from snugllm.spec.version import __version__

if TYPE_CHECKING:
    from snugllm.llm import LLM

__all__ = [
    "LLM",
    "BadInputError",
    "DoesNotFitError",
    "NotFiniteError",
    "SamplingParams",
    "SnugError",
    "StructuredOutputsParams",
    "__version__",
]


def __getattr__(name: str) -> Any:
    # LLM imports torch, which takes seconds that `snug --help` should not wait for.
    if name == "LLM":
        from snugllm.llm import LLM

        return LLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
