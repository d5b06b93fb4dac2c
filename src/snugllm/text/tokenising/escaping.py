"""Escaping keeps a client's text from turning into control tokens on its way through the chat template."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from snugllm.spec.errors import BadInputError, as_bad_input

BREAK = "\udfff"
"""No token spans this mark. It is a lone surrogate, so no valid text has it."""

_BLOCK = 2**14  # characters


class Escaper:
    """An escaper marks each spelling of a control token, so that it is tokenised as text."""

    def __init__(self, control_tokens: Iterable[str]) -> None:
        tokens = [token for token in control_tokens if len(token) > 1]
        self._longest = max(map(len, tokens), default=0)
        starts = [f"{re.escape(first)}(?={_any_of(rests)})" for first, rests in _by_first(tokens).items()]
        self._start = re.compile("|".join(starts) or "(?!)")
        self._beginnings = {token[:length] for token in tokens for length in range(2, len(token))}

    def __call__(self, value: Any) -> Any:
        """Return any JSON with a BREAK after the first character of each control token in its strings and keys."""
        if isinstance(value, str):
            require_unicode(value)
            marked = self._mark(value) if len(value) <= _BLOCK else "".join(self._marked_blocks(value))
            return self._mark_end(marked) if "<" in marked else marked
        if isinstance(value, float) and not math.isfinite(value):
            raise BadInputError("A number in the messages or tools is too large for JSON.")
        if isinstance(value, Mapping):
            return {self(key): self(member) for key, member in value.items()}
        if isinstance(value, list | tuple):
            return [self(item) for item in value]
        return value

    def _mark(self, text: str) -> str:
        return self._start.sub(lambda found: found[0] + BREAK, text)

    def _mark_end(self, text: str) -> str:
        """Mark an end that begins a control token, which the template's own `>` or the next text might finish."""
        end = len(text.rstrip())  # Templates trim their texts.
        if text[text.rfind("<") : end] in self._beginnings:
            return text[:end] + BREAK + text[end:]
        return text

    def _marked_blocks(self, text: str) -> Iterator[str]:
        """Mark a long text a block at a time, since a substitution holds two strings for each match."""
        for start in range(0, len(text), _BLOCK):
            end = start + _BLOCK
            ahead = text[end : end + self._longest]  # It completes any token that starts in the block.
            yield self._mark(text[start:end] + ahead).removesuffix(self._mark(ahead))


def require_unicode(text: str) -> None:
    if text.isascii():  # A string knows this without being read, and a conversation may have a million strings.
        return
    with as_bad_input("The prompt is not valid Unicode", UnicodeEncodeError):
        text.encode()


def _any_of(texts: list[str]) -> str:
    """Return a pattern in the shape of a trie, since a thousand control tokens may begin alike."""
    if "" in texts:
        return ""
    branches = [re.escape(first) + _any_of(rests) for first, rests in _by_first(texts).items()]
    return f"(?:{'|'.join(branches)})"


def _by_first(texts: Iterable[str]) -> dict[str, list[str]]:
    """Group texts by their first character, and return the rest of each."""
    rests = defaultdict(list)
    for text in texts:
        rests[text[0]].append(text[1:])
    return rests
