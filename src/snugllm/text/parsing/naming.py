"""These functions work out which tool a call means, where its name is garbled or missing. Nothing is guessed."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from snugllm.text import schemas
from snugllm.text.tools import FunctionTool

# Models copy the ids that clients gave to earlier calls: a counter or a random string, often after a prefix.
# A word with one short number in it, as in `call_ec2`, is more likely a name.
_RANDOM = r"(?=(?:[a-z]*\d){3}|[a-z]*\d[a-z]+\d|(?=[a-f]*\d)[0-9a-f]{4}|[0-9a-z]{20})[0-9a-z]+"
_NAMELESS_ID = re.compile(
    r"functions\.(?:call(?=\d{4}))?[\d:]*"
    rf"|(?:functions\.)?(?:chatcmpl-tool|call_function|call|toolu)[-_](?:\d+_)?(?:\d+|{_RANDOM})(?:_\d+)?"
    r"|(?:chatcmpl-tool|tool_?call|tool_?use|toolu|tool|call|functions?|fc)?[-_:\d]*"
    r"(?:(?=\D*\d)(?:[0-9a-f-]{8,}|[0-9a-z]{20,})(?::\d+)?)?",
    re.IGNORECASE,
)


def name_in_id(call_id: str, tools: Mapping[str, FunctionTool]) -> str | None:
    """Return the name in an id such as `functions.NAME:0`, or None if it holds none."""
    name = re.sub(r":\d+$", "", call_id.removeprefix("functions."))
    for candidate in (name, call_id.rpartition(":")[0], call_id):
        if candidate in tools:
            return candidate
    if _NAMELESS_ID.fullmatch(call_id):
        return None
    # Some clients allow no dots or colons in ids.
    if re.fullmatch(r"functions[\w-]+\d", call_id):
        meant = [each for each in tools if re.fullmatch(r"functions_?\d+|functions__\d+", call_id.replace(each, "", 1))]
        if len(meant) == 1:
            return meant[0]
    return name


def only_tool_for(arguments: Mapping[str, Any], tools: Iterable[FunctionTool]) -> FunctionTool | None:
    """Return the tool that takes these arguments, if exactly one does."""
    suitable = [tool for tool in tools if _takes(tool, arguments)]
    return suitable[0] if len(suitable) == 1 else None


def name_before_key(word: str, tools: Mapping[str, FunctionTool]) -> str | None:
    """Return the name of a tool that is joined to one of its keys, if the word can be split so in exactly one way."""
    heads = (word[:end] for end in range(1, len(word)))
    names = [name for name in heads if name in tools and word[len(name) :] in tools[name].properties]
    return names[0] if len(names) == 1 else None


def _takes(tool: FunctionTool, arguments: Mapping[str, Any]) -> bool:
    """Say whether the arguments have the keys and the types that the tool's schema asks for."""
    if not all(key in arguments for key in tool.required):
        return False
    lists_nothing = "properties" not in tool.parameters and not tool.properties
    takes_others = tool.parameters.get("additionalProperties", lists_nothing)
    for key, value in arguments.items():
        if key not in tool.properties and takes_others is False:
            return False
        types = tool.types_of(key)
        if types and value is not None and schemas.type_name(value) not in types:
            return False
    return True
