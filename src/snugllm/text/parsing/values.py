"""This module makes JSON of an argument that the model writes bare, where only the tool's schema tells 2 from "2"."""

import ast
import re
import warnings
from contextlib import suppress

import msgspec

from snugllm.text.parsing.repair import escaped, repaired
from snugllm.text.parsing.scanner import Sink
from snugllm.text.schemas import type_name
from snugllm.text.tools import to_json

GLANCE = 64  # characters that tell what a long value is
_LONGEST_LITERAL = 2**16  # Python's parser takes a hundred times a text's size in RAM.


class ValueWriter:
    """This passes a string on as it comes, once it is known to be one. Any other value waits for its end."""

    def __init__(self, types: set[str], sink: Sink) -> None:
        self._types = types
        self._sink = sink
        self._held: list[str] = []
        self._length = 0
        self._is_string = False
        if types == {"string"}:
            self._begin_string()

    def write(self, text: str) -> None:
        if self._is_string:
            self._sink(escaped(text))
            return
        self._held.append(text)
        had_glance = self._length >= GLANCE
        self._length += len(text)
        if not had_glance and self._length >= GLANCE and self._can_only_be_string("".join(self._held)[:GLANCE]):
            self._begin_string()

    def close(self) -> None:
        if self._is_string:
            self._sink('"')
        else:
            self._sink(_typed("".join(self._held), self._types))

    def _can_only_be_string(self, start: str) -> bool:
        if re.fullmatch(r"\s*(?:[-+.\deE]*|(?i:true|false|null|none))\s*", start):
            return False
        container = container_begun_by(start.lstrip()[0])
        return container is None or (bool(self._types) and container not in self._types)

    def _begin_string(self) -> None:
        self._is_string = True
        self._sink('"')
        self.write("".join(self._held))


def container_begun_by(character: str) -> str | None:
    return {"[": "array", "{": "object"}.get(character)


def _typed(text: str, types: set[str]) -> str:
    """Return a value as JSON. One that fits none of its types stays a string, for the client to refuse."""
    bare = text.strip()
    spellings = [bare]
    if types and bare.lower() in ("true", "false", "null"):
        spellings.append(bare.lower())
    if types and "string" not in types:
        spellings.append(_from_python(bare) or repaired(bare) or bare)
    for spelling in spellings:
        with suppress(ValueError, RecursionError):
            kind = type_name(msgspec.json.decode(spelling))
            is_wanted = kind in types or not types or (kind == "null" and "string" not in types)
            if is_wanted and kind != "string":
                return spelling
    return to_json(text)


def _from_python(text: str) -> str | None:
    """Return a Python literal as JSON. Some templates show earlier arguments so, and their models answer in kind."""
    if len(text) > _LONGEST_LITERAL:
        return None
    # A warning would put the text in the log.
    with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return to_json(ast.literal_eval(text))
    return None
