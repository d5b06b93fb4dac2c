"""This module finds which properties an object may have, and which schemas each one's value must fit."""

from typing import Any, NamedTuple

from snugllm.text.constraints import limits
from snugllm.text.constraints.branches import Branch, Brancher
from snugllm.text.constraints.keywords import schemas_of_property, values_of
from snugllm.text.constraints.patterns import CHARACTER
from snugllm.text.constraints.rules import Rules
from snugllm.text.constraints.scalars import Lexeme, Scalars, has_conditions, quoted
from snugllm.text.tools import to_json


class Properties(NamedTuple):
    """These are an object's keys, each with the schemas that its value must fit."""

    named: dict[str, list[Any]]
    matching: list[tuple[Lexeme, list[Any]]]  # other keys that match one of patternProperties
    rest: list[tuple[Lexeme, list[Any]]]


class PropertyFinder:
    def __init__(self, brancher: Brancher, scalars: Scalars, rules: Rules, *, bare_key: str | None) -> None:
        """With `bare_key`, the lexemes of keys match that regular expression and have no quotes."""
        self._brancher = brancher
        self._scalars = scalars
        self._rules = rules
        self._budget = rules.budget
        self._bare_key = bare_key

    def find(self, branch: Branch, *, closed: bool) -> Properties:
        """Return the properties of the objects that fit a branch. A `closed` object has none of the `rest`."""
        names = [each for each in self._brancher.of(values_of(branch.parts, "propertyNames")) if "string" in each.types]
        keys = self._named_keys(branch, names)
        patterns = self._patterns(branch)
        self._budget.spend(limits.SUBSCHEMAS, (len(keys) + len(patterns)) * (len(branch.parts) + len(patterns)) // 4)
        open_names = [each for each in names if each.constants is None]
        is_any_name = not all(has_conditions(each, "string") for each in open_names)

        named = {}
        for key in keys:
            matched = [
                pattern for pattern in patterns if self._scalars.accepts(quoted(patterns[pattern]), to_json(key))
            ]
            is_allowed = is_any_name or any(self._fits(key, each) for each in names)
            named[key] = _schemas_of(branch, key=key, patterns=matched) if is_allowed else [False]

        def others(pattern: str | None) -> list[tuple[Lexeme, list[Any]]]:
            """Return the keys that are not named, and that match this pattern or else none."""
            matched = [] if pattern is None else [pattern]
            schemas = _schemas_of(branch, key=None, patterns=matched)
            if any(schema is False for schema in schemas):
                return []
            # A key that matches two patterns is left out.
            taken = [self._rules.choice(to_json(key)[1:-1] for key in keys)] if keys else []
            taken += [terminal for other, terminal in patterns.items() if other != pattern]
            conditions = [f"~({' | '.join(taken)})"] if taken else []
            if pattern is not None:
                conditions.append(f"({patterns[pattern]})")
            if is_any_name and not patterns:
                return [(self._lexeme(conditions), schemas)]
            lexemes = (self._key_lexeme(each, conditions) for each in open_names)
            return [(lexeme, schemas) for lexeme in lexemes if lexeme]

        matching = [each for pattern in patterns for each in others(pattern)]
        rest = [] if closed else others(None)
        return Properties(named=named, matching=matching, rest=rest)

    def _named_keys(self, branch: Branch, names: list[Branch]) -> list[str]:
        tables = values_of(branch.parts, "properties")
        limits.PROPERTIES.require(sum(len(table) for table in tables))
        limits.PROPERTIES.require(sum(len(each.constants or ()) for each in names))
        keys = [key for table in tables for key in table]
        keys += branch.required
        keys += [key for each in names for kind, key in each.constants or () if kind == "string"]
        self._budget.spend(limits.CONSTANTS, len(keys) * max(1, len(names)))
        return list(dict.fromkeys(keys))

    def _patterns(self, branch: Branch) -> dict[str, str]:
        """Return the terminal of each pattern for keys."""
        tables = values_of(branch.parts, "patternProperties")
        limits.CONDITIONS.require(sum(len(table) for table in tables))
        return {pattern: self._scalars.pattern_terminal(pattern) for table in tables for pattern in table}

    def _key_lexeme(self, names: Branch, conditions: list[str]) -> Lexeme | None:
        if not conditions and not self._bare_key:
            return self._scalars.string(names)
        with self._budget.trial():
            return self._scalars.tried(self._lexeme([self._scalars.string_terminal(names), *conditions]))

    def _lexeme(self, conditions: list[str]) -> Lexeme:
        if self._bare_key:
            return Lexeme(terminal=" & ".join([f"/{self._bare_key}/", *conditions]))
        return quoted(" & ".join([f"/{CHARACTER}*/", *conditions]))

    def _fits(self, key: str, names: Branch) -> bool:
        if names.constants is not None and ("string", key) not in names.constants:
            return False
        with self._budget.trial():
            if not has_conditions(names, "string"):
                return True
            lexeme = self._scalars.string(names)
            return lexeme is not None and self._scalars.accepts(lexeme, to_json(key))


def _schemas_of(branch: Branch, *, key: str | None, patterns: list[str]) -> list[Any]:
    return [schema for part in branch.parts for schema in schemas_of_property(part, key, patterns)]
