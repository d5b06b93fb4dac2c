"""A JSON config whose fields are checked as they are read."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from snugllm.spec.errors import BadInputError, as_bad_input
from snugllm.spec.sizes import MIB, format_size

T = TypeVar("T")

_LARGEST_FILE = 16 * MIB
_LARGEST_COUNT = 2**24
_LARGEST_NUMBER = 1e12


class Config:
    """A field that is null counts as missing, and one with no default is required."""

    def __init__(self, fields: Mapping[str, Any], origin: str, overrides: Mapping[str, Any] | None = None) -> None:
        self.origin = origin
        self._original, self._overrides = fields, overrides or {}
        self._fields = {**fields, **self._overrides}

    @classmethod
    def read(cls, path: Path, origin: str, *, largest: int = _LARGEST_FILE) -> "Config":
        with as_bad_input(f"Cannot read {origin} as JSON", OSError, ValueError, RecursionError):
            if (size := path.stat().st_size) > largest:
                raise BadInputError(f"{origin} has {format_size(size)}, which is too much for a config.")
            fields = json.loads(path.read_bytes())  # From bytes, it honours a byte-order mark.
        if not isinstance(fields, dict):
            raise BadInputError(f"{origin} must hold a JSON object.")
        return cls(fields, origin)

    def overridden(self, overrides: Mapping[str, Any]) -> "Config":
        return Config(self._fields, self.origin, overrides)

    def spelling(self, *names: str) -> str:
        """Which of a field's names this config uses: an overridden one, or else the first that it has."""
        present = [name for name in names if self._fields.get(name) is not None]
        return max(present, key=self._overrides.__contains__, default=names[0])

    def section(self, name: str) -> "Config":
        return Config(self.get(name, dict[str, Any], {}), self.origin)

    def by_precedence(self) -> tuple["Config", "Config"]:
        """The overrides alone, and the file alone, for a field that an overridden section may have left out."""
        return Config(self._overrides, self.origin), Config(self._original, self.origin)

    def inner(self, name: str) -> "Config":
        """A model inside a larger one. It inherits the outer fields, and overrides of either reach it."""
        own = self._original.get(name)
        if not isinstance(own, dict):
            raise self.error(f"the field {name} is missing")
        stated = {field: value for field, value in own.items() if value is not None}
        nested = self.get(name, dict[str, Any]) if name in self._overrides else {}
        return Config({**self._original, **stated}, self.origin, {**self._overrides, **nested})

    def get(self, name: str, kind: type[T], default: T | None = None) -> T:
        if (value := self._fields.get(name)) is not None:
            with as_bad_input(f"In {self.origin}, {name} cannot be {value!r}", msgspec.ValidationError):
                return msgspec.convert(value, kind)
        if default is None:
            raise self.error(f"the field {name} is missing")
        return default

    def count(self, name: str, default: int | None = None, *, most: int = _LARGEST_COUNT) -> int:
        if not 1 <= (value := self.get(name, int, default)) <= most:
            raise self.error(f"{name} must be between 1 and {most:,}, not {value:,}")
        return value

    def positive(self, name: str, default: float) -> float:
        if not 0 < (value := self.get(name, float, default)) <= _LARGEST_NUMBER:
            raise self.error(f"{name} must be above 0 and at most {_LARGEST_NUMBER:g}, not {value}")
        return value

    def token_ids(self, name: str) -> list[int]:
        """A field that holds one id, several or none."""
        return [self._fields[name]] if isinstance(self._fields.get(name), int) else self.get(name, list[int], [])

    def only(self, *names: str) -> dict[str, Any]:
        return {name: self._fields[name] for name in names if self._fields.get(name) is not None}

    def error(self, problem: str) -> BadInputError:
        return BadInputError(f"In {self.origin}, {problem}. Correct the file, or use --hf-overrides.")

    def unsupported(self, feature: str) -> BadInputError:
        return BadInputError(
            f"{self.origin} asks for {feature}, which Snug does not support. Use a checkpoint without it."
        )
