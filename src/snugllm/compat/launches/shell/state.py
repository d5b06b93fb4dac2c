"""A state is what a shell knows at one point of a script."""

import copy
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path, PurePosixPath

from snugllm.compat.launches.reading import Reading
from snugllm.compat.launches.words import Word, unresolved

ARGUMENTS = "@"  # the variable that holds $1, $2 and so on

Value = tuple[str, ...]  # an array's items, or a plain variable's one


class State:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self.variables: dict[str, Value] = {name: (value,) for name, value in environment.items()}
        self.variables[ARGUMENTS] = ()
        self.exported: dict[str, None] = {}  # names that the script exports, in order
        self.status: bool | None = True  # whether the last command succeeded, or None if that cannot be known
        self.is_reached = True  # False after `exit`, `return` and the like

    def fork(self, reading: Reading) -> "State":
        reading.spend(characters=len(self.variables))
        other = copy.copy(self)
        other.variables = dict(self.variables)
        other.exported = dict(self.exported)
        return other

    def become(self, states: Sequence["State"], *, line: int) -> None:
        """Become what holds after any one of these. A variable on which they differ is unresolved."""
        reached = [state for state in states if state.is_reached]
        self.is_reached = bool(reached)
        if not reached:
            return
        statuses = {state.status for state in reached}
        self.status = statuses.pop() if len(statuses) == 1 else None
        self.exported = {name: None for state in reached for name in state.exported}
        names = {name: None for state in reached for name in state.variables}
        merged = {name: _either(name, [state.variables.get(name, ()) for state in reached], line) for name in names}
        self.variables.clear()  # It stays the same dict, since an assignment may be under way.
        self.variables |= merged

    def restore(self, values: Mapping[str, Value | None]) -> None:
        """Give variables their earlier values. None stands for one that was not set."""
        for name, value in values.items():
            if value is None:
                self.variables.pop(name, None)
            else:
                self.variables[name] = value

    def text(self, name: str) -> str:
        return "".join(self.variables.get(name, ())[:1])

    def path(self, marked: str) -> Path | None:
        """Return where a word leads from the script's folder, or None if that cannot be known."""
        word = Word(str(PurePosixPath(self.text("PWD"), marked)))
        return None if word.gap or "\0" in word.text else Path(word.text)


def _either(name: str, values: list[Value], line: int) -> Value:
    if all(value == values[0] for value in values):
        return values[0]
    shared = tuple(items[0] for items in takewhile(lambda items: len(set(items)) == 1, zip(*values, strict=False)))
    gap = unresolved(f"${name}, which depends on what a command gives at line {line}")
    differing = (word for value in values for item in value[len(shared) :] for word in item.split())
    has_flags = any(word.startswith("-") for word in differing)
    return (*shared, f"-{gap}" if has_flags else gap)  # With its dash, it cannot pass for another flag's value.
