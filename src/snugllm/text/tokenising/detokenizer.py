"""Turning tokens into text one at a time, never splitting a character."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_CONTEXT = 4
_MOST_HELD = 16


class Detokenizer:
    """A token's text can depend on those before it, so each is decoded behind the last few that were shown."""

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        # The context must hold whole characters only.
        tails = (list(prompt[-length:]) for length in range(_CONTEXT, 0, -1))
        self._context = next((tail for tail in tails if _INCOMPLETE not in decode(tail)), [])
        self._held: list[int] = []
        self._shown = len(decode(self._context))  # characters of the context and the held tokens

    def push(self, token: int) -> str:
        self._held.append(token)
        text = self._decode(self._context + self._held)
        whole = text.rstrip(_INCOMPLETE)
        fresh = whole[self._shown :]
        self._shown += len(fresh)
        if whole == text:
            # Tokens without text, as skipped special ones are, cannot stand in for the context.
            if context := self._decode(self._held):
                self._context, self._shown = self._held, len(context)
            elif fresh:
                self._context += self._held
            self._held = []
        elif len(self._held) > _MOST_HELD:  # An endless run of broken bytes must not be decoded again and again.
            waiting = min(len(text) - self._shown, _CONTEXT - 1)  # Only these can still become a character.
            fresh += text[self._shown : len(text) - waiting]
            self._context, self._held = [], self._held[-_MOST_HELD // 2 :]
            self._shown = max(0, len(self._decode(self._held)) - waiting)
        return fresh

    def flush(self) -> str:
        """What is left when the answer ends inside a character."""
        return self._decode(self._context + self._held)[self._shown :]
