"""This module finds the schema that a `$ref` names. Nothing is ever fetched."""

import json
import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any
from urllib.parse import unquote, urljoin

DEEPEST_SCHEMA = 64

_ROOT = "https://schema.invalid/"  # Only addresses of a known scheme can be joined.
_LONGEST_ADDRESS = 2048


class References:
    """These are the references within the schema `root`."""

    def __init__(
        self, root: Mapping[str, Any], *, spend: Callable[[int], None] = lambda _: None, most: float = math.inf
    ) -> None:
        """`$id` and `$anchor` are sought in the first `most` subschemas. `spend` is told of all that are met."""
        self.root = root
        self._spend = spend
        self._most = most

    def target(self, schema: Mapping[str, Any]) -> Any:
        """Return what the schema's `$ref` names, or None."""
        bases, named = self._index
        base = bases.get(id(schema), _ROOT)
        address, _, fragment = schema["$ref"].partition("#")
        address = _joined(base, address)
        if fragment and not fragment.startswith("/"):
            return named.get(f"{address}#{fragment}")
        return _follow(fragment, named.get(address))

    @cached_property
    def _index(self) -> tuple[dict[int, str], dict[str, Any]]:
        """Return the base address of each subschema by its identity, and the subschemas by address or anchor."""
        bases: dict[int, str] = {}
        named: dict[str, Any] = {_ROOT: self.root}
        text = json.dumps(self.root, default=str)
        if '"$id"' not in text and '"$anchor"' not in text:
            return bases, named
        waiting: list[tuple[Any, str]] = [(self.root, _ROOT)]
        while waiting and len(bases) < self._most:
            value, base = waiting.pop()
            if isinstance(value, Mapping):
                address, _, anchor = _text(value.get("$id")).partition("#")
                base = _joined(base, address)
                bases[id(value)] = base
                named.setdefault(base, value)
                named.setdefault(f"{base}#{_text(value.get('$anchor')) or anchor}", value)
            members = value.values() if isinstance(value, Mapping) else value
            containers = [member for member in members if isinstance(member, dict | list)]
            self._spend(len(containers))
            waiting += [(member, base) for member in containers]
        return bases, named


def _follow(pointer: str, root: Any) -> Any:
    """Return what a JSON pointer such as `/$defs/a` names, or None."""
    target = root
    for escaped in unquote(pointer).split("/", DEEPEST_SCHEMA)[1:]:
        step = escaped.replace("~1", "/").replace("~0", "~")
        if isinstance(target, Mapping):
            target = target.get(step)
        elif isinstance(target, list) and step.isdecimal() and len(step) < 10 and int(step) < len(target):
            target = target[int(step)]
        else:
            return None
    return target


def _joined(base: str, address: str) -> str:
    if not address:
        return base
    address = address[:_LONGEST_ADDRESS]
    try:
        return urljoin(base, address)[:_LONGEST_ADDRESS]
    except ValueError:  # An address that is no URL is only a name.
        return address


def _text(value: Any) -> str:
    return value if isinstance(value, str) else ""
