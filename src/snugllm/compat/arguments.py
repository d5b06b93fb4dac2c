"""An argument is a flag with its values, be it typed, an entry of a file of options, or a keyword in Python."""

import json
from dataclasses import dataclass
from typing import Any

from snugllm.compat.table import affirmed, find_rule, is_negated
from snugllm.spec.errors import as_bad_input


@dataclass(frozen=True)
class Argument:
    """This is a flag and the words that are its values."""

    name: str  # as it was typed, with its dashes
    values: tuple[str, ...] = ()

    @classmethod
    def of(cls, key: str, value: Any) -> "Argument":
        """Write a keyword argument, or an entry of a file of options, as a flag."""
        if isinstance(value, bool):
            return cls(f"--{key}" if value else f"--no-{key}")
        items = value if isinstance(value, list | tuple | set) else [value]
        with as_bad_input(f"{key} cannot be written as JSON", TypeError, ValueError):
            words = [json.dumps(item, default=str) if isinstance(item, dict | list) else str(item) for item in items]
        return cls(f"--{key}", tuple(words))

    @property
    def key(self) -> str:
        """This is the name without dashes before it, `no-`, or the keys that follow a dot."""
        return affirmed(self.name).partition(".")[0]

    @property
    def is_negated(self) -> bool:
        return is_negated(self.name)

    @property
    def option(self) -> str:
        """This is the option of Snug's that a flag of another engine sets, if any."""
        rule = find_rule(self.key)
        return rule.maps_to if rule else ""

    @property
    def is_known(self) -> bool:
        return find_rule(self.key) is not None


def is_unset(value: Any) -> bool:
    return value is None or (isinstance(value, list | tuple | set | dict) and not value)
