"""These rules are for the strings and keys of JSON: between its own quotes, or between markers as Gemma 4 has them."""

import re
from collections.abc import Sequence
from typing import Protocol

from snugllm.text.constraints.branches import Branch
from snugllm.text.constraints.markers import Markers
from snugllm.text.constraints.members import Member
from snugllm.text.constraints.rules import Rules
from snugllm.text.constraints.scalars import Scalars
from snugllm.text.dialects.markup import BARE_KEY
from snugllm.text.tools import to_json

_CHARACTER = r'(?:[^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u00[01][0-9a-fA-F])'


class Strings(Protocol):
    """Its methods return expressions."""

    any: str
    bare_key: str | None  # a regular expression for the keys that a schema does not list, if they have no quotes

    def one_of(self, texts: Sequence[str]) -> str: ...

    def fitting(self, branch: Branch) -> str | None:
        """Write the strings that meet a branch's conditions, or return None if none does."""

    def item(self, text: str) -> Member:
        """Return a constant as a member of an array whose items all differ."""

    def member(self, key: str, value: str) -> Member:
        """Return an object's member. `value` is an expression for all that follows the key."""


class QuotedStrings:
    """These are JSON's own strings."""

    bare_key: str | None = None

    def __init__(self, rules: Rules, markers: Markers, scalars: Scalars, inner_markers: Sequence[str]) -> None:
        """A string that has no conditions may hold the tokens of `inner_markers`, which no terminal matches."""
        self._rules = rules
        self._scalars = scalars
        self.any = rules.terminal(f'/"{_CHARACTER}*"/')
        tokens = markers.tokens(inner_markers)
        if tokens:
            marker = rules.either(tokens)
            start = rules.terminal(f'/"{_CHARACTER}*/')
            middle = rules.terminal(f"/{_CHARACTER}+/")
            end = rules.terminal(f'/{_CHARACTER}*"/')
            self.any = rules.rule(f"{self.any} | {start} ({marker} {middle}?)* {marker} {end}")

    def one_of(self, texts: Sequence[str]) -> str:
        return self._rules.terminal(self._rules.choice(map(to_json, texts)))

    def fitting(self, branch: Branch) -> str | None:
        lexeme = self._scalars.string(branch)
        return lexeme.named(self._rules) if lexeme else None

    def item(self, text: str) -> Member:
        return Member(key=to_json(text), value='""')

    def member(self, key: str, value: str) -> Member:
        return Member(key=to_json(key), value=value)


class MarkedStrings:
    """These stand between two `quote` markers, and have no escapes. So none holds that marker, unless as plain text."""

    bare_key: str | None = BARE_KEY

    def __init__(
        self, rules: Rules, markers: Markers, scalars: Scalars, quote: str, inner_markers: Sequence[str]
    ) -> None:
        self._rules = rules
        self._markers = markers
        self._scalars = scalars
        self._quote = quote
        self._opening = markers.literal(quote)
        self._text = markers.without([quote])
        tokens = markers.tokens(marker for marker in inner_markers if marker != quote)
        inner = markers.stretches(self._text, tokens)
        self.any = rules.rule(f"{self._opening} {inner} {markers.then(self._text, quote)}")

    def one_of(self, texts: Sequence[str]) -> str:
        return self._between_markers(self._rules.choice(texts))

    def fitting(self, branch: Branch) -> str | None:
        lexeme = self._scalars.unescaped_string(branch)
        return self._between_markers(f"{self._text} & {lexeme.terminal}") if lexeme else None

    def item(self, text: str) -> Member:
        return Member(lead=self._opening, key=text, value=self._opening)

    def member(self, key: str, value: str) -> Member:
        if re.fullmatch(BARE_KEY, key):
            return Member(key=key, value=value)
        return Member(lead=self._opening, key=key, value=f"{self._opening} {value}")

    def _between_markers(self, text: str) -> str:
        return self._rules.rule(f"{self._opening} {self._markers.then(text, self._quote)}")
