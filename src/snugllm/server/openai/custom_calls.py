"""The model calls a custom tool as a function. A chat's reply shows the call's text instead of its arguments."""

from collections.abc import Container, Iterator, Sequence
from typing import Any

from snugllm.text.pieces import Piece
from snugllm.text.tools import read_custom_input


class CustomCalls:
    """This rewrites the calls of one choice. The text is inside JSON, so it is held back until its call has ended."""

    def __init__(self, names: Container[str]) -> None:
        self._names = names
        self._indices: set[int] = set()
        self._open: int | None = None
        self._held: list[str] = []

    def decode(self, pieces: Sequence[Piece], *, is_last: bool) -> Iterator[Piece]:
        """Yield the pieces, with a custom call's text in place of its arguments."""
        for piece in pieces:
            if piece.kind == "arguments" and piece.call == self._open:
                self._held.append(piece.text)
                continue
            yield from self._release()
            if piece.kind == "call" and piece.text in self._names:
                self._indices.add(piece.call)
                self._open = piece.call
            yield piece
        if is_last:
            yield from self._release()

    def rename(self, calls: Sequence[dict[str, Any]]) -> None:
        """Give the custom ones among a message's or a delta's `tool_calls` their own type and keys."""
        for place, call in enumerate(calls):
            if call.get("index", place) in self._indices:
                call["custom"] = call.pop("function")
                call["custom"]["input"] = call["custom"].pop("arguments")
                if "type" in call:
                    call["type"] = "custom"

    def _release(self) -> Iterator[Piece]:
        if self._open is not None:
            yield Piece("arguments", read_custom_input("".join(self._held)), self._open)
        self._open = None
        self._held = []
