"""Tokenising takes about a hundred times a text's size in RAM, so one that is far too long is refused before that."""

import string
from collections.abc import Callable, Sized

from snugllm.spec.errors import TooLongError

_SLICE = 2**14  # characters that are tokenised at once
_OVERLAP = 2**9  # more characters than any token has
_DIGITS_TOGETHER = 3  # Many tokenisers group a number's digits in threes, from its start.


def refuse_if_too_long(text: str, most: int | None, encode: Callable[[str], Sized]) -> None:
    """Raise if `text` has clearly more than `most` tokens. It is counted in slices, and only until that shows.

    A cut splits a token, so each slice runs on into the next, and the tokens of that overlap are taken off again.
    """
    if most is None or len(text) <= max(most, _SLICE):
        return
    clearly_more = most + most // 4 + 256  # Cuts still leave the count a little uncertain.
    start = 0
    counted = 0
    while start < len(text):
        cut = _next_cut(text, start)
        overlap = text[cut : cut + _OVERLAP]
        counted += len(encode(text[start:cut] + overlap)) - len(encode(overlap))
        if counted > clearly_more:
            estimate = counted * len(text) // min(cut, len(text))
            raise TooLongError.of(estimate, most, is_estimate=True)
        start = cut


def _next_cut(text: str, start: int) -> int:
    """Return where the slice from `start` ends, which is never inside a group of digits."""
    piece = text[start : start + _SLICE]
    last_digits = len(piece) - len(piece.rstrip(string.digits))
    return start + _SLICE - last_digits % _DIGITS_TOGETHER
