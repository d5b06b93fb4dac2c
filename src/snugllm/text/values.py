"""Making JSON of an argument that the model writes bare, where only the tool's schema tells 2 from "2"."""

import ast
import re
import warnings
from contextlib import suppress

import msgspec

from snugllm.text.scanner import Sink
from snugllm.text.schemas import type_name
from snugllm.text.tools import to_json

_GLANCE = 64  # characters that tell what a long value is
_LONGEST_LITERAL = 2**16  # Python's parser takes a hundred times a text's size in RAM.


class ValueWriter:
    """Strings, and long arrays and objects, go on as they come. Anything else waits for its end."""

    def __init__(self, types: set[str], sink: Sink) -> None:
        self._types, self._sink = types, sink
        self._held: list[str] = []
        self._length = 0
        self._passing: str | None = None
        if types == {"string"}:
            self._pass_as("string")

    def write(self, text: str) -> None:
        if self._passing:
            self._sink(to_json(text)[1:-1] if self._passing == "string" else text)
            return
        self._held.append(text)
        before, self._length = self._length, self._length + len(text)
        if before < _GLANCE <= self._length and (kind := self._kind("".join(self._held)[:_GLANCE].lstrip())):
            self._pass_as(kind)

    def close(self) -> None:
        if self._passing is None:
            self._sink(_typed("".join(self._held), self._types))
        elif self._passing == "string":
            self._sink('"')

    def _kind(self, start: str) -> str | None:
        if not start or re.fullmatch(r"[-+.\deE]+\s*|(?i:true|false|null|none)\s*", start):
            return None
        container = {"[": "array", "{": "object"}.get(start[0])
        if container is None or (self._types and container not in self._types):
            return "string"
        is_python = "'" in start.partition('"')[0]
        return container if self._types and "string" not in self._types and not is_python else None

    def _pass_as(self, kind: str) -> None:
        self._passing = kind
        if kind == "string":
            self._sink('"')
        self.write("".join(self._held))


def _typed(text: str, types: set[str]) -> str:
    """A value that fits none of its types stays a string, for the client to refuse."""
    bare = text.strip()
    spellings = [bare]
    if types:
        spellings += [bare.lower()] if bare.lower() in ("true", "false", "null") else []
        spellings += [] if "string" in types else _from_python(bare)
    for spelling in spellings:
        with suppress(ValueError, RecursionError):
            kind = type_name(msgspec.json.decode(spelling))
            is_wanted = kind in types or not types or (kind == "null" and "string" not in types)
            if is_wanted and kind != "string":
                return spelling
    return to_json(text)


def _from_python(text: str) -> list[str]:
    """Some templates show earlier arguments as Python prints them, and their models answer in kind."""
    if len(text) > _LONGEST_LITERAL:
        return []
    # A warning would put the text in the log.
    with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [to_json(ast.literal_eval(text))]
    return []
