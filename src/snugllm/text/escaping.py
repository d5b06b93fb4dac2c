"""Keeping a client's text from turning into control tokens on its way through the chat template."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from snugllm.spec.errors import BadInputError, as_bad_input

BREAK = "\udfff"
"""No token spans this mark. It is a lone surrogate, so no valid text has it."""


class Escaper:
    def __init__(self, control_tokens: Iterable[str]) -> None:
        rests = _by_first(token for token in control_tokens if len(token) > 1)
        starts = (f"{re.escape(first)}(?={_any_of(rest)})" for first, rest in rests.items())
        self._start = re.compile("|".join(starts) or "(?!)")

    def __call__(self, value: Any) -> Any:
        """Any JSON, with a BREAK after the first character of each control token in its strings and keys."""
        if isinstance(value, str):
            require_unicode(value)
            return self._start.sub(lambda found: found[0] + BREAK, value)
        if isinstance(value, float) and not math.isfinite(value):
            raise BadInputError("A number in the messages or tools is too large for JSON.")
        if isinstance(value, Mapping):
            return {self(key): self(member) for key, member in value.items()}
        return list(map(self, value)) if isinstance(value, list | tuple) else value


def require_unicode(text: str) -> None:
    with as_bad_input("The prompt is not valid Unicode", UnicodeEncodeError):
        text.encode()


def _any_of(texts: list[str]) -> str:
    """A pattern in the shape of a trie, since a tokeniser may have a thousand control tokens that begin alike."""
    if "" in texts:
        return ""
    return "(?:" + "|".join(re.escape(first) + _any_of(rest) for first, rest in _by_first(texts).items()) + ")"


def _by_first(texts: Iterable[str]) -> dict[str, list[str]]:
    rests = defaultdict(list)
    for text in texts:
        rests[text[0]].append(text[1:])
    return rests
