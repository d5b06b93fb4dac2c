"""A request offers tools, and says how the model may use them."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from pydantic_core import from_json

from snugllm.spec.errors import BadInputError
from snugllm.text import custom_tools, schemas
from snugllm.text.references import DEEPEST_SCHEMA, References

NAME_CHARACTER = r'[^\s<>"\\{}`]'
TOOL_NAME = re.compile(NAME_CHARACTER + "{1,256}")
MOST_TOOLS = 1024


@dataclass(frozen=True)
class FunctionTool:
    """A tool is a function of the client's that the model may ask it to call."""

    name: str
    description: str
    parameters: Mapping[str, Any]  # a JSON schema
    strict: bool = False
    _types: dict[str | None, set[str]] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def parse(cls, given: Any) -> Self:
        """Check a tool that is given in OpenAI's form."""
        kind, function = _unwrap(given)
        if function is None:
            raise BadInputError(
                'Each of tools must be {"type": "function", "function": {...}} or {"type": "custom", "custom": {...}}, '
                f"not {given!r:.80}."
            )
        if kind == "custom":
            function = custom_tools.as_function(function)
        name = function.get("name")
        parameters = function.get("parameters") or {"type": "object", "properties": {}}
        if not isinstance(name, str) or not TOOL_NAME.fullmatch(name):
            raise BadInputError(
                f"A tool's name has 1 to 256 characters, without spaces, quotes or brackets. {name!r:.80} is not one."
            )
        if not isinstance(parameters, Mapping):
            raise BadInputError(f"The parameters of the tool {name} must be a JSON schema, which is an object.")
        schemas.require_depth(parameters, DEEPEST_SCHEMA, f"The schema of the tool {name}")
        return cls(
            name=name,
            description=str(function.get("description") or ""),
            parameters=parameters,
            strict=bool(function.get("strict")),
        )

    @cached_property
    def _references(self) -> References:
        return schemas.references_of(self.parameters)

    @cached_property
    def properties(self) -> dict[str, Any]:
        return schemas.properties(self._references)

    @property
    def required(self) -> list[str]:
        """Return the keys that the top of the schema requires."""
        return [key for key in schemas.listed(self.parameters.get("required")) if isinstance(key, str)]

    def types_of(self, key: str) -> set[str]:
        """Return the JSON types that an argument may have. None are given if the schema has none."""
        listed = key if key in self.properties else None  # All the keys that are not listed share one entry.
        if listed not in self._types:
            schema = schemas.other_properties(self._references) if listed is None else self.properties[listed]
            self._types[listed] = schemas.types(schema, self._references)
        return self._types[listed]

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolUse:
    """This says which tools a request shows to the model, and which calls it allows or requires."""

    offered: tuple[FunctionTool, ...] = ()  # to be shown in the prompt
    allowed: tuple[FunctionTool, ...] = ()
    withheld: tuple[FunctionTool, ...] = ()  # by a choice of none. Most prompts leave them out.
    required: bool = False
    most_calls: int | None = None  # Any further call ends the answer.

    @property
    def has_tools(self) -> bool:
        return bool(self.offered or self.withheld)

    @property
    def forbids_calls(self) -> bool:
        return self.most_calls == 0

    @cached_property
    def by_name(self) -> dict[str, FunctionTool]:
        return {tool.name: tool for tool in self.offered}

    @cached_property
    def needs_grammar(self) -> bool:
        """Say whether the tools ask for a grammar, which holds every call to the syntax."""
        is_narrowed = len(self.allowed) < len(self.offered)
        return self.required or is_narrowed or any(tool.strict for tool in self.allowed)

    @classmethod
    def parse(cls, tools: Sequence[Any] | None, choice: Any = None, *, parallel: bool = True) -> Self:
        """Check OpenAI's `tools`, `tool_choice` and `parallel_tool_calls`.

        The limit on calls stands without tools too, since Kimi-K3's messages may declare some.
        """
        if not tools and choice not in (None, "none", "auto"):
            raise BadInputError("tool_choice asks for a call, and the request has no tools.")
        tools = tools or ()
        require_few_tools(len(tools))
        offered = tuple(FunctionTool.parse(tool) for tool in tools)
        if len({tool.name for tool in offered}) < len(offered):
            raise BadInputError("Two of tools have the same name. Give each its own.")
        if choice == "none":
            return cls(withheld=offered, most_calls=0)
        most_calls = None if parallel else 1
        match choice:
            case None | "auto" | "required":
                return cls(offered=offered, allowed=offered, required=choice == "required", most_calls=most_calls)
            case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*listed]}}:
                allowed = _chosen(listed, offered)
                return cls(offered=offered, allowed=allowed, required=mode == "required", most_calls=most_calls)
            case {"type": "allowed_tools"}:
                raise BadInputError("allowed_tools needs a mode, which is auto or required, and a list of tools.")
        return cls(offered=offered, allowed=_chosen([choice], offered), required=True, most_calls=1)


def quoted_result(text: str) -> str:
    """Return a tool's result as it stands in a user's message, where the prompt has no other place for it."""
    return f"<tool_response>\n{text}\n</tool_response>"


def require_few_tools(count: int) -> None:
    if count > MOST_TOOLS:
        raise BadInputError(f"A request may have {MOST_TOOLS} tools, and this one has {count}.")


def _unwrap(given: Any) -> tuple[str, Mapping[str, Any] | None]:
    """Return the type of a tool or of a choice of one, and what it holds under that name."""
    match given:
        case {"type": "custom", "custom": Mapping() as custom}:
            return "custom", custom
        case {"function": Mapping() as function} if given.get("type", "function") == "function":
            return "function", function
    return "", None


def _chosen(choices: Sequence[Any], offered: Sequence[FunctionTool]) -> tuple[FunctionTool, ...]:
    """Return the offered tools that the choices name."""
    if not choices:
        raise BadInputError("allowed_tools lists no tool. To allow none, set tool_choice to none.")
    known = {tool.name for tool in offered}
    names = set()
    for choice in choices:
        _, named = _unwrap(choice)
        if named is None:
            raise BadInputError(
                f"tool_choice must be none, auto, required, allowed_tools or a named function, not {choice!r:.80}."
            )
        name = named.get("name")
        if not isinstance(name, str) or name not in known:
            raise BadInputError(f"tool_choice names {name!r:.80}, which is not among the tools.")
        names.add(name)
    return tuple(tool for tool in offered if tool.name in names)


def read_custom_input(arguments: str) -> str:
    """Return the text of a call to a custom tool. Arguments that hold none are passed on, for the tool to refuse."""
    text = custom_tools.input_of(read_arguments(arguments))
    return arguments if text is None else text


def read_arguments(text: str) -> dict[str, Any]:
    """Return a call's arguments as an object, even if they are cut off or broken, so that a conversation can go on."""
    try:
        value = from_json(text.strip() or "{}", allow_inf_nan=False, allow_partial="trailing-strings")
        to_json(value)  # This refuses a number such as 1e999, which was read as infinity.
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {"arguments": text}


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)
