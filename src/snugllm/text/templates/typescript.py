"""Kimi-K2.5 learnt to read tools that are declared in TypeScript. The layout is that of its tool_declaration_ts.py."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

_INDENT = "  "
_DEEPEST = 16  # levels of indentation, each of which lengthens every line inside it
_ROOT = "parameters"  # the name of a schema that refers to itself
_NUMBER_BOUNDS = ("maximum", "minimum")
_BOUNDS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": _NUMBER_BOUNDS,
    "integer": _NUMBER_BOUNDS,
    "array": ("maxItems", "minItems"),
}
_IN_A_UNION = {
    "string": "string",
    "number": "number",
    "integer": "number",
    "boolean": "boolean",
    "null": "null",
    "object": "{}",
    "array": "Array<any>",
}


class UnwritableSchemaError(Exception):
    """A schema has something that this layout cannot say."""


def declare_tools(tools: Sequence[Mapping[str, Any]]) -> str:
    """Write tools, which are in OpenAI's form, as one namespace of functions."""
    try:
        functions = "\n".join(_Function().declare(tool["function"]) for tool in tools)
    except (LookupError, TypeError, AttributeError, RecursionError) as error:  # A client's schema may hold anything.
        raise UnwritableSchemaError from error
    return f"# Tools\n\n## functions\nnamespace functions {{\n{functions}\n}}\n"


class _Function:
    """This writes one function, and gathers the definitions that its schema holds."""

    def __init__(self) -> None:
        self._definitions: dict[str, Any] = {}
        self._refers_to_root = False

    def declare(self, function: Mapping[str, Any]) -> str:
        schema = function.get("parameters") or {}
        parameters = self._object(schema, "")
        lines = []
        if self._refers_to_root:
            required = set(schema.get("required", ()))
            fields = [
                self._field(schema, name, indent=_INDENT, required=required) for name in schema.get("properties", ())
            ]
            lines.append(f"interface {_ROOT} {_braces(fields, '')}\n")
            parameters = _ROOT
        for name, definition in list(self._definitions.items()):
            lines.append(_comment(definition.get("description"), ""))
            lines.append(f"interface {name} {self._type(definition, '')}\n")
        lines.append(_comment(function.get("description"), ""))
        lines.append(f"type {function['name']} = (_: {parameters}) => any;")
        return "".join(lines)

    def _type(self, schema: Any, indent: str) -> str:
        if len(indent) > _DEEPEST * len(_INDENT):
            raise UnwritableSchemaError
        if isinstance(schema, bool) or schema == {}:
            return "null" if schema is False else "any"
        if "$ref" in schema:
            return self._reference(schema["$ref"])
        if "anyOf" in schema:
            return " | ".join(self._type(option, indent) for option in schema["anyOf"])
        if "enum" in schema:
            return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in schema["enum"])
        kind = schema["type"]
        if isinstance(kind, list):
            return " | ".join(_IN_A_UNION[each] for each in kind)
        if kind == "object":
            return self._object(schema, indent)
        if kind == "array":
            return self._array(schema.get("items") or {}, indent)
        return "number" if kind == "integer" else str(kind)

    def _object(self, schema: Mapping[str, Any], indent: str) -> str:
        self._definitions.update(schema.get("$defs") or {})
        inner = indent + _INDENT
        required = set(schema.get("required", ()))
        names = sorted(schema.get("properties", ()), key=lambda name: (name not in required, name))
        fields = [self._field(schema, name, indent=inner, required=required) for name in names]
        others = schema.get("additionalProperties")
        if others is not None:
            other_type = "never" if others is False else self._type(others, inner)
            fields.append(f"{inner}[k: string]: {other_type}")
        return _braces(fields, indent)

    def _field(self, owner: Mapping[str, Any], name: str, *, indent: str, required: set[str]) -> str:
        schema = owner["properties"][name]
        remarks = _remarks(schema, indent)
        default = schema.get("default") if isinstance(schema, Mapping) else None
        if default is not None:
            shown = repr(default) if isinstance(default, int | float) else json.dumps(default, ensure_ascii=False)
            remarks += f"{indent}// Default: {shown}\n"
        optional = "" if name in required else "?"
        return f"{remarks}{indent}{name}{optional}: {self._type(schema, indent)}"

    def _array(self, items: Any, indent: str) -> str:
        inner = indent + _INDENT
        remarks = _remarks(items, inner)
        if remarks:
            return f"Array<\n{remarks}{inner}{self._type(items, inner)}\n{indent}>"
        return f"Array<{self._type(items, indent)}>"

    def _reference(self, path: str) -> str:
        if path == "#":
            self._refers_to_root = True
            return _ROOT
        name = path.rpartition("/")[2]
        if not path.startswith("#/$defs/") or name not in self._definitions:
            raise UnwritableSchemaError
        return name


def _braces(fields: list[str], indent: str) -> str:
    if not fields:
        return "{}"
    return "{\n" + ",\n".join(fields) + f"\n{indent}}}"


def _remarks(schema: Any, indent: str) -> str:
    """Write a schema's description and bounds as comments."""
    if isinstance(schema, bool):
        return ""
    remarks = _comment(schema.get("description"), indent)
    is_plain = isinstance(schema.get("type"), str) and not {"$ref", "anyOf", "enum"} & schema.keys()
    if not is_plain:
        return remarks
    bounds = [f"{key}: {schema[key]}" for key in _BOUNDS.get(schema["type"], ()) if key in schema]
    if bounds:
        remarks += f"{indent}// {', '.join(bounds)}\n"
    return remarks


def _comment(text: str | None, indent: str) -> str:
    if not text:
        return ""
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in text.split("\n"))
