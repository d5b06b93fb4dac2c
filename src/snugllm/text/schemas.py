"""What Snug reads from a JSON schema itself. It may be any JSON at all, since clients' schemas are often loose."""

from collections.abc import Iterator, Mapping
from typing import Any

from snugllm.spec.errors import BadInputError

DEEPEST_SCHEMA = 64

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def require_depth(value: Any, most: int, what: str) -> None:
    """Every object and array is a level."""
    level = [value]
    for _ in range(most + 1):
        if not (containers := [each for each in level if isinstance(each, dict | list)]):
            return
        level = [member for each in containers for member in (each.values() if isinstance(each, dict) else each)]
    raise BadInputError(f"{what} is nested more than {most} levels deep. Flatten it.")


def type_name(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "")


def alternatives(schema: Any, root: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The schema, and those that it refers to or combines."""
    waiting, seen = [schema], set()
    while waiting:
        if not isinstance(schema := waiting.pop(), Mapping) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield schema
        waiting += [each for keyword in ("anyOf", "oneOf", "allOf") for each in listed(schema.get(keyword))]
        if isinstance(reference := schema.get("$ref"), str):
            target: Any = root
            for step in reference.split("/")[1:]:
                target = target.get(step) if isinstance(target, Mapping) else None
            waiting.append(target)


def properties(root: Mapping[str, Any]) -> dict[str, Any]:
    found = (each.get("properties") for each in alternatives(root, root))
    return {key: schema for each in found if isinstance(each, Mapping) for key, schema in each.items()}


def constants(schema: Mapping[str, Any]) -> list[Any]:
    return [schema["const"]] if "const" in schema else listed(schema.get("enum"))


def types(schema: Any, root: Mapping[str, Any]) -> set[str]:
    """The JSON types that a value may have, with integers as numbers. Empty if the schema does not say."""
    names: set[str] = set()
    for each in alternatives(schema, root):
        names.update(name for name in listed(each.get("type")) if isinstance(name, str))
        names.update(map(type_name, constants(each)))
        names.update(["null"] if each.get("nullable") is True else [])
    return {"number" if name == "integer" else name for name in names} & set(_TYPE_NAMES.values())


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
