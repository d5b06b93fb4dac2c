"""Some arguments of vLLM's calls mean nothing to Snug. They are accepted where they cannot change the answer."""

from collections.abc import Mapping
from types import EllipsisType
from typing import Any, TypeAlias

from snugllm.spec.errors import BadInputError

Neutral: TypeAlias = Mapping[str, tuple[Any, ...] | EllipsisType]
"""Each argument has the values that ask for nothing, besides None. An ellipsis stands for all values."""


def require_neutral(name: str, value: Any, *, neutral: tuple[Any, ...]) -> None:
    is_plain = isinstance(value, str | int | float | list | dict)  # An array cannot say whether it equals another.
    if value is not None and not (is_plain and value in neutral):
        raise BadInputError(f"{name} changes the answer, and Snug does not support it. Leave it out.")


def without_neutral(given: Mapping[str, Any], known: Neutral) -> dict[str, Any]:
    """Return the arguments that are not among the `known` ones, each of which must ask for nothing."""
    for name, neutral in known.items():
        if not isinstance(neutral, EllipsisType):
            require_neutral(name, given.get(name), neutral=neutral)
    return {name: value for name, value in given.items() if name not in known}


class TakesNeutral(type):
    """A class of this type also takes the keyword arguments of its `NEUTRAL`, and keeps none of them."""

    NEUTRAL: Neutral

    def __call__(cls, *positional: Any, **given: Any) -> Any:
        return super().__call__(*positional, **without_neutral(given, cls.NEUTRAL))
