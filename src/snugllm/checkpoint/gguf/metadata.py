"""A GGUF model's metadata and its list of tensors together say what its config said."""

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from snugllm.checkpoint.stored import StoredTensor
from snugllm.spec.errors import BadInputError

T = TypeVar("T")


class Metadata:
    """Metadata is checked as it is read. Keys are as the `gguf` package spells them, with {arch} in them."""

    def __init__(
        self, origin: str, values: Mapping[str, Any], tensors: Mapping[str, StoredTensor] | None = None
    ) -> None:
        self.origin = origin
        self.architecture = str(values.get("general.architecture", ""))
        self.tensors = tensors or {}
        self._values = values
        self._names = {*self.tensors, *(name.split(".", 2)[-1] for name in self.tensors if name.startswith("blk."))}

    def __contains__(self, key: str) -> bool:
        return self.spelling(key) in self._values

    def spelling(self, key: str) -> str:
        return key.replace("{arch}", self.architecture)

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Return a value, which must be of this type. One that is read with no default is required."""
        if key not in self:
            if default is None:
                raise self.error(f"the key {self.spelling(key)} is missing")
            return default
        value = self._values[self.spelling(key)]
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            raise self.error(f"{self.spelling(key)} cannot be {value!r:.80} ({error})") from error

    def fields(self, **keys: str) -> dict[str, Any]:
        """Return the values of those keys that are there, unchecked, under the names of a config's fields."""
        return {field: self._values[self.spelling(key)] for field, key in keys.items() if key in self}

    def keys_under(self, section: str) -> list[str]:
        """Return the keys that start with this name and a dot, as the file spells them."""
        start = f"{self.spelling(section)}."
        return [key for key in self._values if key.startswith(start)]

    def has_tensor(self, *names: str) -> bool:
        """Tell whether there is any of these tensors. A name without its `blk.N.` may be in any layer."""
        return not self._names.isdisjoint(names)

    def error(self, problem: str) -> BadInputError:
        return BadInputError(f"In {self.origin}, {problem}. Download or convert it again.")

    def unsupported(self, feature: str) -> BadInputError:
        return BadInputError(f"{self.origin} asks for {feature}, which Snug does not support. Use a model without it.")
