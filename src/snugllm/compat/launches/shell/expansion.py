"""Quotes, variables, arrays and arithmetic are expanded into words."""

import glob
import re
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from tree_sitter import Node

from snugllm.compat.launches.reading import Reading
from snugllm.compat.launches.shell.arithmetic import calculate
from snugllm.compat.launches.shell.state import ARGUMENTS, State, Value
from snugllm.compat.launches.shell.syntax import adjacent, line_of, source
from snugllm.compat.launches.words import Word, guarded, resolved, unresolved, unset

_EXPANSIONS = ("expansion", "command_substitution", "process_substitution", "arithmetic_expansion")
_QUOTES = ("string", "raw_string", "ansi_c_string")
_IN_TEXT = re.compile(
    r"\\(?P<escaped>.)|\$(?P<name>[A-Za-z_][A-Za-z0-9_]*|[0-9@*#?$!])|(?P<unparsed>\$[({])", re.DOTALL
)
_PARAMETER = re.compile(
    rb"\s*\$\{(?P<prefix>[#!](?=[\w@*]))?(?P<name>\w+|[@*#?$!])(?:\[(?P<index>[^]]*)\])?"
    rb"(?P<operator>:?[-=+?]|##?|%%?|//?|,,|\^\^|:|(?=\}))"
)


class _Fragment(NamedTuple):
    text: str
    is_quoted: bool


_NEXT_ITEM = _Fragment(" ", is_quoted=False)


class Expander:
    def __init__(self, state: State, reading: Reading, output_of: Callable[[Node], str]) -> None:
        self._state = state
        self._reading = reading
        self._output_of = output_of

    def words(self, nodes: Iterable[Node]) -> list[str]:
        """Return a command's arguments or an array's items. What is not quoted is split at spaces."""
        words: list[list[str]] = []
        for group in adjacent(nodes):
            is_open = False
            for piece in self._word(group):
                for at, part in enumerate([piece.text] if piece.is_quoted else re.split(r"[ \t\n]+", piece.text)):
                    is_open = is_open and at == 0
                    if part or piece.is_quoted:
                        if not is_open:
                            words.append([])
                        words[-1].append(part)
                        is_open = True
        self._reading.spend(steps=len(words))
        return ["".join(parts) for parts in words]

    def text(self, nodes: list[Node]) -> str:
        return "".join(piece.text for piece in self._word(nodes))

    def pattern(self, nodes: list[Node]) -> str:
        return _pattern(self._word(nodes))

    def number(self, node: Node) -> int | None:
        """Return the value of `((...))` or `$((...))`."""
        if node.has_error or len(node.named_children) != 1:
            return None
        return calculate(node.named_children[0], self._operand, self._reading)

    def _operand(self, node: Node) -> str | None:
        is_name = node.type in ("variable_name", "word") and source(node).isidentifier()
        return resolved("".join(self._value(source(node))[:1]) if is_name else self.text([node]))

    def _word(self, nodes: list[Node]) -> list[_Fragment]:
        pieces = [piece for node in nodes for piece in self._node(node, quoted=False)]
        if nodes and re.match(r"~(/|$)", source(nodes[0])):
            home = self._state.text("HOME") or "~"
            return [_Fragment(home, is_quoted=True), pieces[0]._replace(text=pieces[0].text[1:]), *pieces[1:]]
        return pieces

    def _node(self, node: Node, *, quoted: bool) -> list[_Fragment]:
        with self._reading.nested():
            pieces = self._pieces(node, quoted=quoted)
        self._reading.spend(steps=0, characters=sum(len(piece.text) + 1 for piece in pieces))
        return pieces

    def _pieces(self, node: Node, *, quoted: bool) -> list[_Fragment]:
        size = node.end_byte - node.start_byte
        match node.type:
            case "raw_string" if not quoted:
                return [_Fragment(source(node, 1, -1), is_quoted=True)]
            case "ansi_c_string" if not quoted and "\\" not in source(node):
                return [_Fragment(source(node, 2, -1), is_quoted=True)]
            case "string":
                return self._between(node, 1, size - 1, quoted=True) if size > 2 else [_Fragment("", is_quoted=True)]
            case "expansion":
                return self._parameter(node, quoted=quoted)
            case "command_substitution":
                return [_Fragment(self._output_of(node), quoted)]
            case "arithmetic_expansion":
                number = self.number(node)
                return [_Fragment(_too_hard(node) if number is None else str(number), quoted)]
            case "process_substitution" | "ansi_c_string":
                return [_Fragment(_too_hard(node), quoted)]
        return self._between(node, 0, size, quoted=quoted)

    def _between(self, node: Node, start: int, end: int, *, quoted: bool) -> list[_Fragment]:
        """Expand some of a node's bytes. Its text is taken from the source, since the tree leaves out spaces."""
        data = node.text or b""
        pieces = []
        for inner in _outermost_parts(node):
            indent = len(inner.text or b"") - len((inner.text or b"").lstrip())
            inner_start = inner.start_byte + indent - node.start_byte
            if start <= inner_start < end:
                pieces += self._plain(node, data[start:inner_start], quoted=quoted)
                pieces += self._node(inner, quoted=quoted)
                start = inner.end_byte - node.start_byte
        return pieces + self._plain(node, data[start:end], quoted=quoted)

    def _plain(self, node: Node, data: bytes, *, quoted: bool) -> list[_Fragment]:
        text = data.decode(errors="replace")
        pieces = []
        at = 0
        for found in _IN_TEXT.finditer(text):
            pieces += [_Fragment(text[at : found.start()], quoted)] if found.start() > at else []
            at = found.end()
            if found["name"]:
                pieces += self._items(found["name"], self._value(found["name"]), index=None, quoted=quoted)
            elif found["unparsed"]:
                pieces.append(_Fragment(_too_hard(node), quoted))
            elif found["escaped"] != "\n":
                keeps_backslash = quoted and found["escaped"] not in '$`"\\'
                pieces.append(_Fragment(found[0] if keeps_backslash else found["escaped"], is_quoted=True))
        return pieces + ([_Fragment(text[at:], quoted)] if text[at:] else [])

    def _value(self, name: str, index: str | None = None) -> Value:
        """Return a variable's items, of which one that is not set has none."""
        variables = self._state.variables
        arguments = variables[ARGUMENTS]
        if name in ("@", "*"):
            value = arguments
        elif name == "#":
            value = (str(len(arguments)),)
        elif name in ("?", "$", "!"):
            value = (unresolved(f"${name}, which only a running script has"),)
        elif name.isdecimal() and name.strip("0"):
            value = arguments[int(name[:9]) - 1 :][:1]
        elif index is None or index in ("@", "*"):
            value = variables.get(name, ())[: None if index else 1]
        elif f"{name}[{index}]" in variables or not re.fullmatch(r"-?[0-9]{1,9}", index):
            value = variables.get(f"{name}[{index}]", ())
        else:
            value = variables.get(name, ())[int(index) :][:1]
        self._reading.expanded.add(name)
        self._reading.spend(characters=sum(len(item) + 1 for item in value))
        return tuple(guarded(name, item) for item in value)

    def _items(self, name: str, value: Value, *, index: str | None, quoted: bool) -> list[_Fragment]:
        if "*" in (name, index):
            return [_Fragment(" ".join(value), quoted)]
        if "@" in (name, index):
            return [piece for item in value for piece in (_NEXT_ITEM, _Fragment(item, quoted))][1:]
        return [_Fragment(value[0] if value else unset(name), quoted)]

    def _parameter(self, node: Node, *, quoted: bool) -> list[_Fragment]:
        """Expand `${...}`."""
        too_hard = [_Fragment(_too_hard(node), quoted)]
        found = _PARAMETER.match(node.text or b"")
        if not found or found["prefix"] == b"!" or node.has_error:
            return too_hard
        name = found["name"].decode()
        operator = found["operator"].decode()
        index = None
        if found["index"] is not None:
            index = resolved(_joined(self._between(node, *found.span("index"), quoted=True)))
            if index is None:
                return too_hard
        value = self._value(name, index)
        known = resolved(" ".join(value))

        def operand(*, quoted: bool) -> list[_Fragment]:
            return self._between(node, found.end(), node.end_byte - node.start_byte - 1, quoted=quoted)

        if found["prefix"]:
            length = len(value) if {name, index} & {"@", "*"} else len(known or "")
            return too_hard if known is None else [_Fragment(str(length), quoted)]
        if not operator or known is None:
            return self._items(name, value, index=index, quoted=quoted)
        if operator[-1] in "-=+?":
            is_missing = not known if operator.startswith(":") else not value
            if operator.endswith("+"):
                return [_Fragment("", quoted)] if is_missing else operand(quoted=quoted)
            if not is_missing:
                return self._items(name, value, index=index, quoted=quoted)
            default = [_Fragment(unset(name), quoted)] if operator.endswith("?") else operand(quoted=quoted)
            if operator.endswith("="):
                self._state.variables[name] = (_joined(default),)
            return [_Fragment("", quoted), *(piece._replace(text=guarded(name, piece.text)) for piece in default)]
        if any(Word(item).gap for item in value) or not value:
            return self._items(name, value, index=index, quoted=quoted)
        edited = self._edited(value, operator, operand(quoted=False), is_array=bool({name, index} & {"@", "*"}))
        if edited is None:
            return too_hard
        if name == "@" and operator == ":":  # Here the script's name counts as the first.
            edited = self._edited(("", *value), operator, operand(quoted=False), is_array=True) or ()
        return self._items(name, edited, index=index, quoted=quoted)

    def _edited(self, value: Value, operator: str, operand: list[_Fragment], *, is_array: bool) -> Value | None:
        """Apply an operator that cuts or rewrites. None stands for a form that Snug does not follow."""
        text = resolved(_joined(operand))
        if text is None or any(Word(item).is_secret for item in value):
            return None
        if operator == ":":
            bounds = re.fullmatch(r"([0-9]{1,9})(?::([0-9]{1,9}))?", text)
            if not bounds:
                return None
            part = slice(int(bounds[1]), int(bounds[1]) + int(bounds[2]) if bounds[2] else None)
            return value[part] if is_array else (value[0][part],)
        if operator in (",,", "^^"):
            return tuple(item.lower() if operator == ",," else item.upper() for item in value)
        if operator.startswith("/"):
            escaped = "".join(piece.text.replace("/", "\0") if piece.is_quoted else piece.text for piece in operand)
            old, _, new = (part.replace("\0", "/") for part in (resolved(escaped) or "").partition("/"))
            if not old or re.search(r"^[#%]|[*?\[]", old):
                return None
            self._reading.spend(characters=len(new) * sum(item.count(old) for item in value))
            return tuple(item.replace(old, new, -1 if operator == "//" else 1) for item in value)
        return tuple(self._trimmed(item, operator, resolved(_pattern(operand)) or "") for item in value)

    def _trimmed(self, text: str, operator: str, pattern: str) -> str:
        """Cut a pattern off the start (#) or the end (%). A doubled operator cuts the longest match."""
        lengths = range(len(text) + 1)
        for length in reversed(lengths) if len(operator) == 2 else lengths:
            self._reading.spend(characters=length)
            at = length if operator.startswith("#") else len(text) - length
            cut, rest = (text[:at], text[at:]) if operator.startswith("#") else (text[at:], text[:at])
            if fnmatchcase(cut, pattern):
                return rest
        return text


def _outermost_parts(node: Node) -> Iterator[Node]:
    """Yield the quoted strings and expansions that lie directly in a node, in order."""
    waiting = node.children[::-1]
    while waiting:
        inner = waiting.pop()
        if inner.type in _EXPANSIONS or inner.type in _QUOTES:
            yield inner
        else:
            waiting += inner.children[::-1]


def _joined(pieces: list[_Fragment]) -> str:
    return "".join(piece.text for piece in pieces)


def _pattern(pieces: list[_Fragment]) -> str:
    return "".join(glob.escape(piece.text) if piece.is_quoted else piece.text for piece in pieces)


def _too_hard(node: Node) -> str:
    return unresolved(f"the expansion at line {line_of(node)}")
