"""This module turns tokens into text one at a time, and never splits a character."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_CONTEXT = 4  # tokens of the prompt, and also the most bytes that a character has
_MOST_HELD = 16  # tokens


class Detokenizer:
    """A detokeniser decodes each token behind the last few that were shown, since its text can depend on them."""

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        self._context = self._whole_ending(prompt)
        self._held: list[int] = []
        self._shown = len(decode(self._context))  # characters of the context and the held tokens

    def push(self, token: int) -> str:
        """Return the characters that this token completes."""
        self._held.append(token)
        text = self._decode(self._context + self._held)
        whole = text.rstrip(_INCOMPLETE)
        fresh = whole[self._shown :]
        self._shown += len(fresh)
        if whole == text:
            # Tokens without text, as skipped special ones are, cannot stand in for the context.
            held_text = self._decode(self._held)
            if held_text:
                self._context = self._held
                self._shown = len(held_text)
            elif fresh:
                self._context += self._held
            self._held = []
        elif len(self._held) > _MOST_HELD:  # An endless run of broken bytes must not be decoded again and again.
            waiting = min(len(text) - self._shown, _CONTEXT - 1)  # Only these can still become a character.
            fresh += text[self._shown : len(text) - waiting]
            self._context = []
            self._held = self._held[-_MOST_HELD // 2 :]
            self._shown = max(0, len(self._decode(self._held)) - waiting)
        return fresh

    def flush(self) -> str:
        """Return what is left when the answer ends inside a character."""
        return self._decode(self._context + self._held)[self._shown :]

    def _whole_ending(self, prompt: Sequence[int]) -> list[int]:
        """Return the prompt's last few tokens, as long as they hold whole characters only."""
        for length in range(_CONTEXT, 0, -1):
            ending = list(prompt[-length:])
            if _INCOMPLETE not in self._decode(ending):
                return ending
        return []
