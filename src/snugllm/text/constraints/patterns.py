"""A schema's `pattern` is in JavaScript's syntax. This module turns it into a terminal for the inside of a string.

llguidance reads most patterns itself. This is for the rest, and above all for look-ahead, which Zod and pydantic
write. A terminal may use "and" and "not", so `(?=A)B` is the texts that match B and begin with A.
"""

import re
from collections.abc import Callable
from functools import cache
from itertools import takewhile
from typing import NamedTuple, TypeAlias

from snugllm.text.constraints import limits
from snugllm.text.constraints.limits import CannotFollowError
from snugllm.text.constraints.rules import NOTHING

_UNESCAPED = r'[^"\\\x00-\x1f]'
_ESCAPED = {'"': r"\\\x22", "\\": r"\\\\", "\n": r"\\n", "\r": r"\\r", "\t": r"\\t", "\b": r"\\b", "\f": r"\\f"}
CHARACTER = rf'(?:{_UNESCAPED}|\\["\\nrtbf])'
"""This matches one character of a JSON string. Each has one spelling, so that "not" cannot be evaded by another."""

ANY_CHARACTER = "(?s:.)"

_LONGEST_TERMINAL = 2**16

_ESCAPE = r"\\(?:[pP]\{[\w=]+\}|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|u\{[0-9a-fA-F]{1,5}\}|.)"
_TOKEN = re.compile(rf"\((?:\?(?:[:=!]|P?<\w+>|<?.))?|\[(?:\\.|[^\]\\])*+\]|{_ESCAPE}|.", re.DOTALL)
_QUANTIFIER = re.compile(r"([*+?]|\{\d+(?:,\d*)?\})\??")
_IN_CLASS = re.compile(rf"({_ESCAPE}|.)(?:-({_ESCAPE}|.))?", re.DOTALL)
_CLASSES = {"d": "[0-9]", "D": "[^0-9]", "w": "[0-9A-Za-z_]", "W": "[^0-9A-Za-z_]", "s": r"\s", "S": r"\S"}
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "0": "\0"}


class _PatternGroup(NamedTuple):
    """Such a group is a look-ahead, or has one or an anchor inside it."""

    opener: str
    alternatives: list[list["_Item"]]


_Item: TypeAlias = str | _PatternGroup  # "^", "$", a group, or a regular expression in Rust's syntax


def require_cheap(regex: str, budget: limits.Budget) -> None:
    """Count what makes a regular expression costly. A run of parts that may be empty costs its length squared."""
    budget.spend(limits.REGEX_TEXT, len(regex))
    syntax = re.sub(r"\\.", "_", regex, flags=re.DOTALL)
    repetitions = re.findall(r"[*{]|(?<!\()\?|[(:>|][\s^$]*(?=[|)])", syntax)
    limits.REPETITIONS.require(len(repetitions))
    unicode_classes = len(re.findall(r"\\[pP]", regex))
    budget.spend(limits.UNICODE_CLASSES, unicode_classes)
    if re.search(r"\(\?[a-zA-Z]{0,8}i", syntax):
        budget.spend(limits.CASELESS_CLASSES, syntax.count("[") + unicode_classes)


class PatternReader:
    """This reads one pattern, and writes its terminal."""

    def __init__(self, pattern: str, class_holds: Callable[[str, str], bool], *, escaped: bool) -> None:
        """`class_holds` says whether a class, in Rust's syntax, holds a character. JSON's strings are `escaped`."""
        self._escaped = escaped
        self._any_character = CHARACTER if escaped else ANY_CHARACTER
        self._any = f"/{self._any_character}*/"
        self._pattern = pattern
        self._class_holds = cache(class_holds)
        self._position = 0

    def terminal(self) -> str:
        """Return an expression for the texts that have a match anywhere in them."""
        whole = _PatternGroup("(", self._read_alternatives(depth=0))
        if self._position < len(self._pattern):
            raise self._refusal("a bracket that closes nothing")
        from_start = self._then([whole], self._any, at_start=True)
        if all(items[:1] == ["^"] for items in whole.alternatives):
            return from_start
        return f"({from_start} | /{self._any_character}+/ {self._then([whole], self._any, at_start=False)})"

    def _then(self, items: list[_Item], rest: str, *, at_start: bool | None) -> str:
        """Return an expression for the items and then the `rest`. `at_start` is None where it may be either."""
        leading = len(list(takewhile(_is_assertion, items)))  # These match no text.
        for index, item in reversed(list(enumerate(items))):
            is_at_start = None if at_start and index > leading else at_start
            if isinstance(item, _PatternGroup):
                rest = self._group_then(item, rest, at_start=is_at_start)
            elif item == "$":
                rest = '""' if rest == self._any else f'({rest} & "")'
            elif item != "^":
                rest = f"/{item}/ {rest}"
            elif is_at_start is None:
                raise self._refusal("a ^ after its start")
            elif not is_at_start:
                rest = NOTHING
            if len(rest) > _LONGEST_TERMINAL:
                raise self._refusal("too many parts")
        return rest

    def _group_then(self, group: _PatternGroup, rest: str, *, at_start: bool | None) -> str:
        after = self._any if _is_assertion(group) else rest
        if len(after) * len(group.alternatives) > _LONGEST_TERMINAL:
            raise self._refusal("too many parts")
        inside = " | ".join(self._then(items, after, at_start=at_start) for items in group.alternatives)
        if not _is_assertion(group):
            return f"({inside})"
        negation = "~" if group.opener == "(?!" else ""
        return f"({negation}({inside}) & {rest})"

    def _read_alternatives(self, depth: int) -> list[list[_Item]]:
        limits.GROUPS.require(depth)
        alternatives: list[list[_Item]] = [[]]
        while (found := _TOKEN.match(self._pattern, self._position)) and found[0] != ")":
            self._position = found.end()
            if found[0] == "|":
                alternatives.append([])
                continue
            item = self._read_group(found[0], depth) if found[0].startswith("(") else self._atom(found[0])
            alternatives[-1].append(self._read_quantifier(item))
        return alternatives

    def _read_group(self, opener: str, depth: int) -> _Item:
        if not re.fullmatch(r"\((\?([:=!]|P?<\w+>))?", opener):
            raise self._refusal("a look-behind" if opener.startswith("(?<") else f"the group {opener}")
        group = _PatternGroup(opener, self._read_alternatives(depth + 1))
        if self._position == len(self._pattern):
            raise self._refusal("an unclosed group")
        self._position += 1
        plain = [[item for item in items if _is_plain(item) and isinstance(item, str)] for items in group.alternatives]
        if _is_assertion(group) or plain != group.alternatives:
            return group
        inside = "|".join("".join(items) for items in plain)
        return f"(?:{inside})"

    def _read_quantifier(self, item: _Item) -> _Item:
        found = _QUANTIFIER.match(self._pattern, self._position)
        if not found:
            return item
        self._position = found.end()
        if _is_plain(item):
            return f"{item}{found[1]}"
        if found[1] != "?":
            raise self._refusal("a look-ahead or an anchor that repeats")
        return _PatternGroup("(", [[item], []])

    def _atom(self, token: str) -> str:
        if token in ("^", "$"):
            return token
        if token in ("[", "*", "+", "?", "\\"):
            raise self._refusal(f"a stray {token}")
        if token == ".":
            return self._in_string(r"[^\n\r\u2028\u2029]")
        if token.startswith("["):
            return self._in_string(self._class(token[1:-1]))
        named = _named_class(token)
        if named:
            return self._in_string(named)
        character = self._character(token)
        if not self._escaped:
            return _spelt(character)
        return f"(?:{_ESCAPED[character]})" if character in _ESCAPED else _spelt(character, in_json=True)

    def _class(self, inside: str) -> str:
        members = []
        for first, last in _IN_CLASS.findall(inside.removeprefix("^")):
            ends = ["\b" if end == r"\b" else end for end in (first, last) if end]
            is_range = not any(_named_class(end) for end in ends)
            dash = "-" if is_range else r"\-"
            members.append(dash.join(_named_class(end) or _spelt(self._character(end)) for end in ends))
        negation = "^" if inside.startswith("^") else ""
        listed = "".join(members) or "[a&&b]"
        return f"[{negation}{listed}]"

    def _in_string(self, members: str) -> str:
        """Return a regular expression for the members of a class as the string spells them."""
        if not self._escaped:
            return members
        forms = [f"[{members}&&{_UNESCAPED}]"]
        forms += [escape for character, escape in _ESCAPED.items() if self._class_holds(members, character)]
        return f"(?:{'|'.join(forms)})"

    def _character(self, token: str) -> str:
        if len(token) == 1:
            return token
        if len(token) > 2:
            return chr(int(token[2:].strip("{}"), 16))
        if token[1] not in _CONTROLS and token[1].isascii() and token[1].isalnum():
            raise self._refusal(f"the escape {token}")
        return _CONTROLS.get(token[1], token[1])

    def _refusal(self, what: str) -> CannotFollowError:
        return CannotFollowError(f"the pattern {self._pattern!r:.80} has {what}. Simplify it, or leave it out.")


def _named_class(token: str) -> str | None:
    r"""Return a class such as `\d` in Rust's syntax, or None if the token is no such class."""
    if token.startswith((r"\p{", r"\P{")):
        return token
    if token.startswith("\\"):
        return _CLASSES.get(token[1:])
    return None


def _spelt(character: str, *, in_json: bool = False) -> str:
    if in_json and character < " ":
        return "[a&&b]"
    return character if character.isalnum() else rf"\x{{{ord(character):x}}}"


def _is_assertion(item: _Item) -> bool:
    if isinstance(item, _PatternGroup):
        return item.opener in ("(?=", "(?!")
    return item in ("^", "$")


def _is_plain(item: _Item) -> bool:
    return isinstance(item, str) and not _is_assertion(item)
