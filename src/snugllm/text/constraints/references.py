"""This module finds the schema that a `$ref` names. Nothing is ever fetched."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any
from urllib.parse import urljoin

import msgspec

from snugllm.text import schemas
from snugllm.text.constraints import limits

_ROOT = "https://schema.invalid/"  # Only addresses of a known scheme can be joined.
_LONGEST_ADDRESS = 2048


class References:
    def __init__(self, root: Mapping[str, Any], budget: limits.Budget) -> None:
        self._root = root
        self._budget = budget

    def target(self, schema: Mapping[str, Any]) -> Any:
        """Return what the schema's `$ref` names, or None."""
        bases, named = self._index
        base = bases.get(id(schema), _ROOT)
        address, _, fragment = schema["$ref"].partition("#")
        address = _joined(base, address)
        if fragment and not fragment.startswith("/"):
            return named.get(f"{address}#{fragment}")
        return schemas.follow(fragment, named.get(address))

    @cached_property
    def _index(self) -> tuple[dict[int, str], dict[str, Any]]:
        """Return the base address of each subschema by its identity, and the subschemas by address or anchor."""
        bases: dict[int, str] = {}
        named: dict[str, Any] = {_ROOT: self._root}
        text = msgspec.json.encode(self._root)
        if b'"$id"' not in text and b'"$anchor"' not in text:
            return bases, named
        waiting: list[tuple[Any, str]] = [(self._root, _ROOT)]
        while waiting:
            value, base = waiting.pop()
            if isinstance(value, Mapping):
                address, _, anchor = _text(value.get("$id")).partition("#")
                base = _joined(base, address)
                bases[id(value)] = base
                named.setdefault(base, value)
                named.setdefault(f"{base}#{_text(value.get('$anchor')) or anchor}", value)
            members = value.values() if isinstance(value, Mapping) else value
            containers = [member for member in members if isinstance(member, dict | list)]
            self._budget.spend(limits.SUBSCHEMAS, len(containers))
            waiting += [(member, base) for member in containers]
        return bases, named


def _joined(base: str, address: str) -> str:
    if not address:
        return base
    return urljoin(base, address[:_LONGEST_ADDRESS])[:_LONGEST_ADDRESS]


def _text(value: Any) -> str:
    return value if isinstance(value, str) else ""
