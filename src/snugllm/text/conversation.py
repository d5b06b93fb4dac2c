"""A client's messages may come in several forms. This module puts them all into one plain form."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, TypeAlias

from snugllm.spec.errors import BadInputError
from snugllm.text.custom_tools import as_arguments
from snugllm.text.tools import read_arguments

REASONING_NAMES = ("reasoning_content", "reasoning", "thinking")  # Templates differ in the one that they read.
TEXT_KINDS = ("text", "input_text", "output_text", "refusal")  # of the parts of a message's content
_LONGEST_NAME = 512  # of an earlier call. Templates may repeat it for each of thousands of results.

Message: TypeAlias = Mapping[str, Any]
Split: TypeAlias = Callable[[str], tuple[str, str]]
"""Such a function parts an unparsed answer into its reasoning and its content."""


def plain_messages(messages: Sequence[Message], split: Split) -> list[dict[str, Any]]:
    """Return messages whose content is a string, whose arguments are objects and whose reasoning has all its names.

    Results are put in the order of their calls. Reasoning that stands in an earlier answer's content is taken out.
    """
    if not messages or not all(isinstance(message, Mapping) and "role" in message for message in messages):
        raise BadInputError("messages must be a list of at least one message, each with a role and content.")
    plain = [_plain_message(message, split) for message in messages]
    ordered: list[dict[str, Any]] = []
    for are_results, group in groupby(plain, key=lambda message: message["role"] == "tool"):
        if are_results and ordered:
            ordered += _in_order_of_calls(results=group, calls=ordered[-1].get("tool_calls", []))
        else:
            ordered += group
    return ordered


def _in_order_of_calls(*, results: Iterable[dict[str, Any]], calls: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Sort results. Most templates show no ids, so only its place says which call a result answers."""
    places = {call["id"]: place for place, call in enumerate(calls)}
    return sorted(results, key=lambda result: places.get(str(result.get("tool_call_id")), len(places)))


def _plain_message(given: Message, split: Split) -> dict[str, Any]:
    message = {key: value for key, value in given.items() if value is not None}
    message["content"] = text_of(given.get("content"))
    calls = message.pop("tool_calls", None)
    if calls:
        if not isinstance(calls, list):
            raise BadInputError("A message's tool_calls must be a list.")
        message["tool_calls"] = [_plain_call(call) for call in calls]
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    if not reasoning and isinstance(message.get("thinking"), str):  # This is its name in gpt-oss's own examples.
        reasoning = message["thinking"]
    if message["role"] == "assistant" and not reasoning:
        reasoning, message["content"] = split(message["content"])
    if reasoning:
        if not isinstance(reasoning, str):
            raise BadInputError("A message's reasoning must be a string.")
        message |= dict.fromkeys(REASONING_NAMES, reasoning)
    return message


def _plain_call(call: Any) -> dict[str, Any]:
    function = _function_of(call)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise BadInputError("Each of a message's tool_calls needs a function with a name, or a custom name and input.")
    name = function["name"]
    if len(name) > _LONGEST_NAME:
        raise BadInputError(f"The name of the earlier call to {name!r:.80} has more than {_LONGEST_NAME} characters.")
    arguments = function.get("arguments") or {}
    if not isinstance(arguments, str | Mapping):
        raise BadInputError(f"The arguments of the earlier call to {name!r:.80} must be JSON text or an object.")
    if isinstance(arguments, str):
        arguments = read_arguments(arguments)
    return {"id": str(call.get("id")), "type": "function", "function": {"name": name, "arguments": arguments}}


def _function_of(call: Any) -> Any:
    match call:
        case {"type": "custom", "custom": {"name": name, "input": str(text)}}:
            return {"name": name, "arguments": as_arguments(text)}
        case {"function": function}:
            return function
    return None


def text_of(content: Any) -> str:
    """Return the text of a message's content, which is a string or a list of parts."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list) or not all(isinstance(part, Mapping) for part in content):
        raise BadInputError("A message's content must be a string or a list of parts.")
    return "\n".join(_text_of_part(part) for part in content)


def _text_of_part(part: Mapping[str, Any]) -> str:
    kind = part.get("type")
    text = part.get("refusal" if kind == "refusal" else "text")
    if kind not in TEXT_KINDS or not isinstance(text, str):
        raise BadInputError(f"Snug reads only content parts that hold text, and not this {kind!r:.80}.")
    return text
