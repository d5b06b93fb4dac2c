"""This module knows which keywords of a JSON schema bind a value, and which of them Snug can hold an answer to."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from snugllm.text import schemas
from snugllm.text.constraints.limits import CannotFollowError

Part: TypeAlias = dict[str, Any]
"""A part holds one schema's keywords, all well formed, and spelt as in the draft of 2020."""

_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")

# No grammar expresses these in general. Keywords that are in neither table are annotations.
_LACKING = (
    "if",
    "contains",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedItems",
    "unevaluatedProperties",
    "$dynamicRef",
    "$recursiveRef",
)


def _is(*kinds: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, kinds)


def _is_number(value: Any) -> bool:
    return schemas.type_name(value) == "number"


def _is_type(value: Any) -> bool:
    names = schemas.listed(value)
    return (
        0 < len(names) < 16
        and all(isinstance(name, str) for name in names)
        and schemas.named_types(names) <= schemas.TYPES
    )


_IS_FOLLOWED: dict[str, Callable[[Any], bool]] = {
    "type": _is_type,
    "const": lambda _: True,
    "not": lambda value: isinstance(value, bool) or value == {},
    "required": lambda value: isinstance(value, list) and set(map(type, value)) <= {str},
    "uniqueItems": _is(bool),
    "items": _is(Mapping, bool, list),
    **dict.fromkeys(("$ref", "pattern", "format"), _is(str)),
    **dict.fromkeys(("enum", "allOf", "anyOf", "oneOf", "prefixItems"), _is(list)),
    **dict.fromkeys(("properties", "patternProperties"), _is(Mapping)),
    **dict.fromkeys(("additionalProperties", "additionalItems", "propertyNames"), _is(Mapping, bool)),
    **dict.fromkeys(_COUNTS, lambda value: _is_number(value) and value >= 0 and value % 1 == 0),
    **dict.fromkeys(("minimum", "maximum"), _is_number),
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), _is(int, float)),
    "multipleOf": lambda value: _is_number(value) and value > 0,
    **dict.fromkeys(_LACKING, lambda _: False),
}


def read_keywords(schema: Mapping[str, Any], *, strict: bool) -> Part:
    """Return the keywords that bind. One that Snug cannot follow is refused if `strict`, and left out if not."""
    part: Part = {}
    for keyword, value in schema.items():
        if keyword not in _IS_FOLLOWED:
            continue
        if _IS_FOLLOWED[keyword](value):
            part[keyword] = int(value) if keyword in _COUNTS else value
        elif strict:
            raise CannotFollowError(f"no grammar holds an answer to {keyword}: {value!r:.80}. Leave that keyword out.")
    _modernise(part)
    return part


def _modernise(part: Part) -> None:
    """Respell the keywords of older drafts."""
    additional_items = part.pop("additionalItems", True)
    if isinstance(part.get("items"), list):
        part["prefixItems"] = part["items"]
        part["items"] = additional_items
    for exclusive, inclusive in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if not isinstance(part.get(exclusive), bool):
            continue
        is_exclusive = part.pop(exclusive)
        if is_exclusive and inclusive in part:
            part[exclusive] = part.pop(inclusive)


def values_of(parts: tuple[Part, ...], keyword: str) -> list[Any]:
    """Return a keyword's value in each of the parts that have it."""
    return [part[keyword] for part in parts if keyword in part]


def schemas_of_property(part: Part, key: str | None, patterns: Iterable[str]) -> list[Any]:
    """Return a part's schemas for the value of a key that matches these patterns. The key is None if not named."""
    own = [part["properties"][key]] if key in part.get("properties", ()) else []
    own += [part["patternProperties"][each] for each in patterns if each in part.get("patternProperties", ())]
    if not own and "additionalProperties" in part:
        own.append(part["additionalProperties"])
    return own
