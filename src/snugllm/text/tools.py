"""The tools that a request offers, and how the model may use them."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from pydantic_core import from_json

from snugllm.spec.errors import BadInputError
from snugllm.text import schemas

TOOL_NAME = re.compile(r'[^\s<>"\\{}`]{1,256}')
_MOST_TOOLS = 1024


@dataclass(frozen=True)
class FunctionTool:
    name: str
    description: str
    parameters: Mapping[str, Any]  # a JSON schema
    strict: bool = False
    _types: dict[str | None, set[str]] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def parse(cls, given: Any) -> Self:
        """From OpenAI's form."""
        kind = given.get("type", "function") if isinstance(given, Mapping) else None
        if kind != "function" or not isinstance(function := given.get("function"), Mapping):
            raise BadInputError(
                f'Each of tools must be {{"type": "function", "function": {{...}}}}, not {given!r:.80}.'
            )
        name, parameters = function.get("name"), function.get("parameters") or {"type": "object", "properties": {}}
        if not isinstance(name, str) or not TOOL_NAME.fullmatch(name):
            raise BadInputError(
                f"A tool's name has 1 to 256 characters, without spaces, quotes or brackets. {name!r:.80} is not one."
            )
        if not isinstance(parameters, Mapping):
            raise BadInputError(f"The parameters of the tool {name} must be a JSON schema, which is an object.")
        schemas.require_depth(parameters, schemas.DEEPEST_SCHEMA, f"The schema of the tool {name}")
        return cls(name, str(function.get("description") or ""), parameters, bool(function.get("strict")))

    @cached_property
    def properties(self) -> dict[str, Any]:
        return schemas.properties(self.parameters)

    def types_of(self, key: str) -> set[str]:
        """Return the JSON types that an argument may have. None are given if the schema has none."""
        listed = key if key in self.properties else None
        if listed not in self._types:
            schema = schemas.other_properties(self.parameters) if listed is None else self.properties[listed]
            self._types[listed] = schemas.types(schema, self.parameters)
        return self._types[listed]

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolUse:
    offered: tuple[FunctionTool, ...] = ()  # to be shown in the prompt
    allowed: tuple[FunctionTool, ...] = ()
    required: bool = False
    most_calls: int | None = None  # Any further call ends the answer.

    @classmethod
    def parse(cls, tools: Sequence[Any] | None, choice: Any = None, *, parallel: bool = True) -> Self | None:
        """From OpenAI's `tools`, `tool_choice` and `parallel_tool_calls`."""
        if len(tools or ()) > _MOST_TOOLS:
            raise BadInputError(f"A request may have {_MOST_TOOLS} tools, and this one has {len(tools or ())}.")
        offered = tuple(map(FunctionTool.parse, tools or ()))
        if len({tool.name for tool in offered}) < len(offered):
            raise BadInputError("Two of tools have the same name. Give each its own.")
        if not offered:
            if choice not in (None, "none", "auto"):
                raise BadInputError("tool_choice asks for a call, and the request has no tools.")
            return None
        if choice == "none":
            return cls(most_calls=0)
        if choice in (None, "auto", "required"):
            return cls(offered, offered, choice == "required", None if parallel else 1)
        function = choice.get("function") if isinstance(choice, Mapping) else None
        if not isinstance(function, Mapping):
            raise BadInputError(f"tool_choice must be none, auto, required or a named function, not {choice!r:.80}.")
        if not (named := tuple(tool for tool in offered if tool.name == function.get("name"))):
            raise BadInputError(f"tool_choice names {function.get('name')!r:.80}, which is not among the tools.")
        return cls(offered, named, required=True, most_calls=1)


def read_arguments(text: str) -> dict[str, Any]:
    """A call's arguments as an object, even if they were cut off or broken: a conversation must be able to go on."""
    try:
        value = from_json(text.strip() or "{}", allow_inf_nan=False, allow_partial="trailing-strings")
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {"arguments": text}


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
