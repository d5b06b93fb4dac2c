"""A schema's `$ref`, `allOf`, `anyOf` and `oneOf` are multiplied out here, into branches that have none of them."""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain, combinations
from typing import Any, TypeAlias

from snugllm.text import schemas
from snugllm.text.constraints import limits
from snugllm.text.constraints.keywords import Part, read_keywords, schemas_of_property, values_of
from snugllm.text.constraints.limits import CannotFollowError
from snugllm.text.references import References

_Constants: TypeAlias = dict[tuple[str, Any], Any]  # values, by their type and a form that can be compared

_DEEPEST_TAG = 3  # levels in which alternatives are searched for a property that tells them apart


class Branch:
    """A value fits a branch if it fits all of its parts."""

    def __init__(self, parts: tuple[Part, ...], budget: limits.Budget) -> None:
        self.parts = parts
        self._budget = budget

    @cached_property
    def types(self) -> frozenset[str]:
        """Return the JSON types that the value may have, with integers as numbers."""
        named = (schemas.named_types(schemas.listed(names)) for names in values_of(self.parts, "type"))
        return schemas.TYPES.intersection(*named)

    @cached_property
    def is_whole(self) -> bool:
        """Say whether a number must be an integer."""
        return any("number" not in schemas.listed(names) for names in values_of(self.parts, "type"))

    @cached_property
    def constants(self) -> _Constants | None:
        """Return the values of the right types that every `enum` and `const` lists, or None without such keywords."""
        common: _Constants | None = None
        lists = values_of(self.parts, "enum") + [[value] for value in values_of(self.parts, "const")]
        for values in lists:
            self._budget.spend(limits.CHOICES, len(values))
            listed = {self._comparable(value): value for value in values if self._has_type(value)}
            common = listed if common is None else {key: common[key] for key in common if key in listed}
        return common

    @cached_property
    def required(self) -> dict[str, None]:
        lists = values_of(self.parts, "required")
        count = sum(len(keys) for keys in lists)
        limits.PROPERTIES.require(count)
        self._budget.spend(limits.CONSTANTS, count)
        return dict.fromkeys(key for keys in lists for key in keys)

    def bounds(self, what: str) -> tuple[int, int | None]:
        """Return the least and the most `Items`, `Properties` or `Length`."""
        least = max(values_of(self.parts, f"min{what}"), default=0)
        most = min(values_of(self.parts, f"max{what}"), default=None)
        return least, most

    def with_part(self, part: Part) -> "Branch":
        return Branch((*self.parts, part), self._budget)

    def _has_type(self, value: Any) -> bool:
        kind = schemas.type_name(value)
        return kind in self.types and not (kind == "number" and self.is_whole and value % 1)

    def _comparable(self, value: Any) -> tuple[str, Any]:
        if not isinstance(value, dict | list):
            return schemas.type_name(value), value
        text = json.dumps(value, sort_keys=True)
        self._budget.spend(limits.GRAMMAR_TEXT, len(text))
        return schemas.type_name(value), text


class Brancher:
    """This finds the branches of one schema's subschemas. A value fits a schema if it fits any of its branches.

    Equal sets of parts give the very same branch, so a recursive schema has finitely many.
    """

    def __init__(self, root: Mapping[str, Any], budget: limits.Budget, *, strict: bool) -> None:
        self._budget = budget
        self._strict = strict
        self._references = References(root, spend=partial(budget.spend, limits.SUBSCHEMAS))
        self._anything = Branch((), budget)
        self._branches: dict[frozenset[int], Branch] = {}
        # Schemas are looked up by identity. Each is kept, so that no other can get its identity.
        self._expanded: dict[int, tuple[Any, list[Branch]]] = {}
        self._exclusive: list[list[list[Branch]]] = []  # the alternatives of each oneOf
        self._properties: dict[tuple[Branch, str], list[Branch]] = {}

    def of(self, conjunction: Iterable[Any]) -> list[Branch]:
        """Return the branches of the values that fit all of these schemas."""
        branches = [self._anything]
        for schema in conjunction:
            branches = self._both(branches, self._expand(schema, depth=1))
        return branches

    def require_exclusive(self) -> None:
        """Refuse a schema in which a value may fit two alternatives of a oneOf. Each has been taken for an anyOf."""
        while self._exclusive:
            alternatives = self._exclusive.pop()
            if _have_distinct_constants(alternatives):
                continue
            if not all(self._are_apart(first, second, depth=0) for first, second in combinations(alternatives, 2)):
                raise CannotFollowError(
                    "a value may fit two alternatives of a oneOf. Use anyOf, or give each a required constant."
                )

    def _expand(self, schema: Any, depth: int) -> list[Branch]:
        self._budget.spend(limits.SUBSCHEMAS)
        if not isinstance(schema, Mapping):
            if self._strict and not isinstance(schema, bool):
                raise CannotFollowError(f"a schema must be an object, true or false, not {schema!r:.80}.")
            return [] if schema is False else [self._anything]
        if id(schema) not in self._expanded:
            limits.CHAIN.require(depth)
            self._expanded[id(schema)] = schema, []  # A schema that leads straight back to itself adds no value.
            self._expanded[id(schema)] = schema, self._multiply_out(schema, depth + 1)
        return self._expanded[id(schema)][1]

    def _multiply_out(self, schema: Mapping[str, Any], depth: int) -> list[Branch]:
        part = read_keywords(schema, strict=self._strict)
        if part.pop("not", False) is not False:
            return []
        required = part.pop("allOf", [])
        any_of = part.pop("anyOf", None)
        one_of = part.pop("oneOf", None)
        if part.pop("$ref", None) is not None:
            required = [self._target(schema), *required]
        # pydantic leaves a tag that has a default out of `required`, and yet cannot read a value without it.
        discriminator = schema.get("discriminator")
        if one_of and isinstance(discriminator, Mapping) and isinstance(discriminator.get("propertyName"), str):
            part["required"] = [*part.get("required", []), discriminator["propertyName"]]

        branches = [self._branch((part,))] if part else [self._anything]
        for other in required:
            branches = self._both(branches, self._expand(other, depth))
        for options in (any_of, one_of):
            if options is None:
                continue
            alternatives = []
            for option in options:
                alternatives.append(self._both(branches, self._expand(option, depth)))
            if options is one_of and self._strict:
                self._exclusive.append(alternatives)
            branches = list(dict.fromkeys(branch for alternative in alternatives for branch in alternative))
        return branches

    def _target(self, schema: Mapping[str, Any]) -> Any:
        target = self._references.target(schema)
        if target is None and self._strict:
            raise CannotFollowError(f"the $ref {schema['$ref']!r:.200} names nothing in the schema. Define it there.")
        return target

    def _both(self, firsts: list[Branch], seconds: list[Branch]) -> list[Branch]:
        if firsts == [self._anything] or seconds == [self._anything]:
            branches = seconds if firsts == [self._anything] else firsts
            self._budget.spend(limits.SUBSCHEMAS, max(0, len(branches) - 1))
            return branches
        both = []
        for first in firsts:
            for second in seconds:
                self._budget.spend(limits.SUBSCHEMAS, 1 + (len(first.parts) + len(second.parts)) // 4)
                both.append(self._branch(first.parts + second.parts))
        return [branch for branch in dict.fromkeys(both) if branch.types]

    def _branch(self, parts: tuple[Part, ...]) -> Branch:
        distinct = {id(part): part for part in parts}
        key = frozenset(distinct)
        if key not in self._branches:
            self._branches[key] = Branch(tuple(distinct.values()), self._budget)
        return self._branches[key]

    def _are_apart(self, firsts: list[Branch], seconds: list[Branch], depth: int) -> bool:
        """Say whether it is certain that no value fits both."""
        self._budget.spend(limits.COMPARISONS, 1 + len(firsts) * len(seconds))
        return all(self._branches_are_apart(first, second, depth) for first in firsts for second in seconds)

    def _branches_are_apart(self, first: Branch, second: Branch, depth: int) -> bool:
        if first.constants is not None and second.constants is not None:
            self._budget.spend(limits.COMPARISONS, min(len(first.constants), len(second.constants)) // 16)
            return first.constants.keys().isdisjoint(second.constants.keys())
        common = self._kinds(first) & self._kinds(second)
        if common != {"object"} or depth == _DEEPEST_TAG:
            return not common
        for key in chain(first.required, second.required):
            if self._are_apart(self._property(first, key), self._property(second, key), depth + 1):
                return True
        return False

    def _kinds(self, branch: Branch) -> frozenset[str]:
        if branch.constants is None:
            return branch.types
        self._budget.spend(limits.COMPARISONS, len(branch.constants) // 16)
        return frozenset(kind for kind, _ in branch.constants)

    def _property(self, branch: Branch, key: str) -> list[Branch]:
        """Return branches that a property's value must fit. Those of `patternProperties` are left out."""
        if (branch, key) not in self._properties:
            parts = [part for part in branch.parts if not _may_match_pattern(part, key)]
            conjunction = [schema for part in parts for schema in schemas_of_property(part, key, patterns=())]
            self._properties[branch, key] = self.of(conjunction)
        return self._properties[branch, key]


def _may_match_pattern(part: Part, key: str) -> bool:
    return "patternProperties" in part and key not in part.get("properties", ())


def _have_distinct_constants(alternatives: Sequence[list[Branch]]) -> bool:
    """Say whether the alternatives list different constants. Long lists of those are common, and need no pairing."""
    seen: set[tuple[str, Any]] = set()
    for branch in chain.from_iterable(alternatives):
        if branch.constants is None or not seen.isdisjoint(branch.constants):
            return False
        seen.update(branch.constants)
    return True
