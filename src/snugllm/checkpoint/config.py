"""A config is a JSON object whose fields are checked as they are read."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from snugllm.spec.errors import BadInputError, as_bad_input
from snugllm.spec.sizes import MIB, format_size

T = TypeVar("T")

# These are entries of `layer_types`.
FULL = "full_attention"
SLIDING = "sliding_attention"
LINEAR = "linear_attention"

_LARGEST_FILE = 16 * MIB
_LARGEST_COUNT = 2**24
_LARGEST_NUMBER = 1e12


class Config:
    """A config holds a file's fields, and the user's overrides of them. Its errors name the file as `origin`.

    A field that is null counts as missing, and one that is read with no default is required.
    """

    def __init__(self, fields: Mapping[str, Any], origin: str, overrides: Mapping[str, Any] | None = None) -> None:
        self.origin = origin
        self._original = fields
        self._overrides = overrides or {}
        self._fields = {**fields, **self._overrides}

    @classmethod
    def read(cls, path: Path, origin: str, *, largest: int = _LARGEST_FILE) -> "Config":
        with as_bad_input(f"Cannot read {origin} as JSON", OSError, ValueError, RecursionError):
            size = path.stat().st_size
            if size > largest:
                raise BadInputError(f"{origin} has {format_size(size)}, which is too much for a config.")
            fields = json.loads(path.read_bytes())  # From bytes, it honours a byte-order mark.
        if not isinstance(fields, dict):
            raise BadInputError(f"{origin} must hold a JSON object.")
        return cls(fields, origin)

    def overridden(self, overrides: Mapping[str, Any]) -> "Config":
        """Return this config with some of its fields replaced."""
        return Config(self._fields, self.origin, overrides=overrides)

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        """Return this config with values for some of the fields that it lacks."""
        lacking = {name: value for name, value in defaults.items() if self._original.get(name) is None}
        return Config({**self._original, **lacking}, self.origin, overrides=self._overrides)

    def spelling(self, *names: str) -> str:
        """Return which of a field's names this config uses: an overridden one, or else the first that it has."""
        present = [name for name in names if self._fields.get(name) is not None]
        for name in present:
            if name in self._overrides:
                return name
        return present[0] if present else names[0]

    def section(self, name: str) -> "Config":
        """Return the object that a field holds, which is empty if the field is missing."""
        return Config(self.get(name, dict[str, Any], {}), self.origin)

    def by_precedence(self) -> tuple["Config", "Config"]:
        """Return the overrides alone, and the file alone, for a field that an overridden section may have left out."""
        return Config(self._overrides, self.origin), Config(self._original, self.origin)

    def inner(self, name: str) -> "Config":
        """Return the config of a model inside a larger one. It inherits the outer fields, and the overrides of both."""
        own = self._original.get(name)
        if not isinstance(own, dict):
            raise self.error(f"the field {name} is missing")
        stated = {field: value for field, value in own.items() if value is not None}
        nested = self.get(name, dict[str, Any]) if name in self._overrides else {}
        return Config({**own, **self._original, **stated}, self.origin, overrides={**self._overrides, **nested})

    def get(self, name: str, kind: type[T], default: T | None = None) -> T:
        """Return a field, which must be of this type."""
        value = self._fields.get(name)
        if value is not None:
            with as_bad_input(f"In {self.origin}, {name} cannot be {value!r}", msgspec.ValidationError):
                return msgspec.convert(value, kind)
        if default is None:
            raise self.error(f"the field {name} is missing")
        return default

    def count(self, name: str, default: int | None = None, *, most: int = _LARGEST_COUNT) -> int:
        """Return a field that is a whole number from 1 to `most`."""
        value = self.get(name, int, default)
        if not 1 <= value <= most:
            raise self.error(f"{name} must be between 1 and {most:,}, not {value:,}")
        return value

    def positive(self, name: str, default: float | None = None) -> float:
        """Return a field that is a number above 0."""
        value = self.get(name, float, default)
        if not 0 < value <= _LARGEST_NUMBER:
            raise self.error(f"{name} must be above 0 and at most {_LARGEST_NUMBER:g}, not {value}")
        return value

    def token_ids(self, name: str) -> list[int]:
        """Return a field that holds one id, several or none, as a list."""
        value = self._fields.get(name)
        if isinstance(value, int):
            return [value]
        return self.get(name, list[int], [])

    def is_null(self, name: str) -> bool:
        """Tell whether a field is there and null, which for a few fields means something else than its default."""
        return name in self._fields and self._fields[name] is None

    def only(self, *names: str) -> dict[str, Any]:
        """Return those of these fields that are there, unchecked."""
        return {name: self._fields[name] for name in names if self._fields.get(name) is not None}

    def error(self, problem: str) -> BadInputError:
        return BadInputError(f"In {self.origin}, {problem}. Correct the file, or use --hf-overrides.")

    def unsupported(self, feature: str) -> BadInputError:
        return BadInputError(
            f"{self.origin} asks for {feature}, which Snug does not support. Use a checkpoint without it."
        )
