"""The statements that set variables are followed."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tree_sitter import Node

from snugllm.compat.launches.reading import Reading
from snugllm.compat.launches.shell import builtins
from snugllm.compat.launches.shell.expansion import Expander
from snugllm.compat.launches.shell.state import ARGUMENTS, State, Value
from snugllm.compat.launches.shell.syntax import line_of, require_parsed, source
from snugllm.compat.launches.words import Word, unresolved

_KEYED_ITEM = re.compile(r"\[([^]]*)\]=(.*)", re.DOTALL)


class Assignments:
    def __init__(self, state: State, expander: Expander, reading: Reading) -> None:
        self._state = state
        self._expander = expander
        self._reading = reading
        self._shadowed: list[dict[str, Value | None]] = []  # by `local`, for each function that is being followed

    @contextmanager
    def for_one_command(self, assignments: Sequence[Node]) -> Iterator[None]:
        """Variables that are set in front of a command are exported, and last only as long as it does."""
        state = self._state
        before = state.fork(self._reading) if assignments else state
        names = [self.assign(each) for each in assignments]
        state.exported |= dict.fromkeys(names)
        yield
        state.restore({name: before.variables.get(name) for name in names})
        for name in set(names) - before.exported.keys():
            state.exported.pop(name, None)

    @contextmanager
    def for_one_call(self, arguments: Sequence[str]) -> Iterator[None]:
        """A function has arguments and local variables of its own."""
        self._shadowed.append({ARGUMENTS: self._state.variables[ARGUMENTS]})
        self._state.variables[ARGUMENTS] = tuple(arguments)
        yield
        self._state.restore(self._shadowed.pop())

    def assign(self, node: Node) -> str:
        """Follow `NAME=VALUE` in any of its forms, and return the name."""
        require_parsed(node)
        variables = self._state.variables
        target, sign, *values = node.children
        name = source(target.children[0] if target.type == "subscript" else target)
        old = variables.get(name, ()) if sign.type == "+=" else ()
        if target.type == "subscript":
            key = self._expander.text(target.children_by_field_name("index"))
            self._assign_item(name, key, self._expander.text(values))
        elif values and values[0].type == "array":
            require_parsed(values[0])
            items = self._expander.words(values[0].named_children)
            variables[name] = (*old, *items)
            for keyed in filter(None, map(_KEYED_ITEM.fullmatch, items)):
                self._assign_item(name, keyed[1], keyed[2])
        else:
            variables[name] = ("".join(old[:1]) + self._expander.text(values), *old[1:])
        self._reading.spend(characters=sum(map(len, old)) + len(old))
        if variables.get(builtins.EXPORTS_ALL):
            self._state.exported[name] = None
        return name

    def _assign_item(self, name: str, key: str, value: str) -> None:
        self._state.variables[f"{name}[{Word(key).text}]"] = (value,)
        self._state.variables[name] = (unresolved(f"all of ${name}, whose items are set by their keys"),)

    def declare(self, node: Node) -> None:
        """Follow `export`, `local`, `declare` and the like."""
        state = self._state
        keyword = node.children[0].type
        before = state.fork(self._reading).variables if keyword == "local" else {}
        names = []
        for each in node.named_children:
            if each.type == "variable_assignment":
                names.append(self.assign(each))
                continue
            for word in self._expander.words([each]):
                name, has_value, value = word.partition("=")
                names.append(name)
                if Word(name).gap:
                    self._reading.warnings.append(f"Snug cannot resolve {Word(name).gap}, which may set variables.")
                elif has_value and name.isidentifier():
                    state.variables[name] = (value,)
        for name in filter(str.isidentifier, names):
            if keyword == "export" or "-x" in names:
                state.exported[name] = None
            if keyword == "local" and self._shadowed:
                self._shadowed[-1].setdefault(name, before.get(name))
        state.status = True

    def calculate(self, node: Node) -> None:
        number = self._expander.number(node)
        self._state.status = None if number is None else bool(number)
        for name in re.findall(r"\b([A-Za-z_]\w*) *(?:\+\+|--|[-+*/%]?=(?!=))", source(node)):
            self._state.variables[name] = (unresolved(f"${name}, which is calculated at line {line_of(node)}"),)
