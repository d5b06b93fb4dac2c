"""These functions read a JSON schema, which may be any JSON at all, since clients' schemas are often loose."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, compress
from typing import Any

from snugllm.spec.errors import BadInputError
from snugllm.text.references import References

INTEGER = "-?(?:0|[1-9][0-9]*)"  # as JSON writes one
NUMBER = rf"{INTEGER}(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"

# An argument's type is looked up while an answer streams, so a schema of any size gets only this much reading.
_MOST_ALTERNATIVES = 2048

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
TYPES = frozenset(_TYPE_NAMES.values())


def require_depth(value: Any, most: int, what: str) -> None:
    """Refuse JSON that nests too deeply. Every object and array is a level.

    This runs on every request's body, so no loop over a level's members is written in Python.
    """
    level = [value]
    for _ in range(most + 1):
        kinds = set(map(type, level))
        arrays = _instances(level, {kind for kind in kinds if issubclass(kind, list)})
        objects = _instances(level, {kind for kind in kinds if issubclass(kind, dict)})
        if not arrays and not objects:
            return
        level = [*chain.from_iterable(arrays), *chain.from_iterable(map(dict.values, objects))]
    raise BadInputError(f"{what} is nested more than {most} levels deep. Flatten it.")


def _instances(values: list[Any], kinds: set[Any]) -> list[Any]:
    """Return the values whose type is among `kinds`. The loops are `map`'s and `compress`'s, which run in C."""
    if not kinds:
        return []
    are_wanted = map(kinds.__contains__, map(type, values))
    return list(compress(values, are_wanted))


def type_name(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "")


def references_of(root: Mapping[str, Any]) -> References:
    return References(root, most=_MOST_ALTERNATIVES)


def alternatives(schema: Any, references: References) -> Iterator[Mapping[str, Any]]:
    """Yield the schema, and those that it refers to or combines, nearest first."""
    waiting = deque([schema])
    seen: set[int] = set()
    room = _MOST_ALTERNATIVES
    while waiting:
        schema = waiting.popleft()
        if not isinstance(schema, Mapping) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield schema
        targets = [references.target(schema)] if isinstance(schema.get("$ref"), str) else []
        combined = [listed(schema.get(keyword)) for keyword in ("anyOf", "oneOf", "allOf")]
        for others in (targets, *combined):
            waiting += others[:room]
            room = max(0, room - len(others))


def properties(references: References) -> dict[str, Any]:
    """Return each property's schema. One that several alternatives list may fit any of theirs."""
    found = defaultdict(list)
    for alternative in alternatives(references.root, references):
        if isinstance(alternative.get("properties"), Mapping):
            for key, schema in alternative["properties"].items():
                found[key].append(schema)
    return {key: each[0] if len(each) == 1 else {"anyOf": each} for key, each in found.items()}


def other_properties(references: References) -> dict[str, Any]:
    """Return a schema for the properties that are not listed by name."""
    found = []
    for alternative in alternatives(references.root, references):
        found.append(alternative.get("additionalProperties"))
        if isinstance(alternative.get("patternProperties"), Mapping):
            found += alternative["patternProperties"].values()
    return {"anyOf": found}


def constants(schema: Mapping[str, Any]) -> list[Any]:
    """Return the values that the schema's `const` or `enum` lists."""
    return [schema["const"]] if "const" in schema else listed(schema.get("enum"))


def types(schema: Any, references: References) -> set[str]:
    """Return the JSON types that a value may have, with integers as numbers. None are given if the schema has none."""
    names: set[str] = set()
    for each in alternatives(schema, references):
        names.update(named_types(listed(each.get("type"))))
        names.update(_TYPE_NAMES.get(kind, "") for kind in set(map(type, constants(each))))
        if each.get("nullable") is True:
            names.add("null")
    return names & TYPES


def named_types(names: Iterable[Any]) -> set[str]:
    """Return the types that a `type` keyword names, with integers as numbers."""
    return {"number" if name == "integer" else name for name in names if isinstance(name, str)}


def listed(value: Any) -> list[Any]:
    """Return the value of a keyword that takes one item or a list, as a list."""
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
