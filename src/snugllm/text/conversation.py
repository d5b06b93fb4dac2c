"""Putting a client's messages into one plain form, whichever of the accepted ones they came in."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, TypeAlias

from snugllm.spec.errors import BadInputError
from snugllm.spec.markup import THINK, THINK_END
from snugllm.text.tools import read_arguments

Message: TypeAlias = Mapping[str, Any]


def plain_messages(messages: Sequence[Message], *, split_reasoning: bool) -> list[dict[str, Any]]:
    """Content is a string, arguments are objects, reasoning has both its names, and results are in the calls' order."""
    if not messages or not all(isinstance(message, Mapping) and "role" in message for message in messages):
        raise BadInputError("messages must be a list of at least one message, each with a role and content.")
    ordered: list[dict[str, Any]] = []
    plain = (_plain(message, split_reasoning) for message in messages)
    for are_results, group in groupby(plain, key=lambda message: message["role"] == "tool"):
        # Most templates show no ids, so only its place says which call a result answers.
        calls = ordered[-1].get("tool_calls", []) if ordered and are_results else []
        places = {call["id"]: place for place, call in enumerate(calls)}
        ordered += sorted(group, key=lambda message: places.get(str(message.get("tool_call_id")), len(places)))
    return ordered


def _plain(given: Message, split_reasoning: bool) -> dict[str, Any]:
    message = {key: value for key, value in given.items() if value is not None}
    message["content"] = text_of(given.get("content"))
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list):
            raise BadInputError("A message's tool_calls must be a list.")
        message["tool_calls"] = list(map(_plain_call, calls))
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    if split_reasoning and message["role"] == "assistant" and not reasoning and THINK_END in message["content"]:
        thoughts, _, content = message["content"].partition(THINK_END)
        reasoning, message["content"] = thoughts.strip().removeprefix(THINK).strip(), content.lstrip()
    if reasoning:
        if not isinstance(reasoning, str):
            raise BadInputError("A message's reasoning must be a string.")
        message["reasoning_content"] = message["reasoning"] = reasoning
    return message


def _plain_call(call: Any) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
        raise BadInputError("Each of a message's tool_calls needs a function with a name.")
    arguments = function.get("arguments") or {}
    if not isinstance(arguments, str | Mapping):
        raise BadInputError(f"The arguments of the earlier call to {name:.80} must be JSON text or an object.")
    arguments = read_arguments(arguments) if isinstance(arguments, str) else arguments
    return {"id": str(call.get("id")), "type": "function", "function": {"name": name, "arguments": arguments}}


def text_of(content: Any) -> str:
    """A message's content is a string or a list of parts."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list) or not all(isinstance(part, Mapping) for part in content):
        raise BadInputError("A message's content must be a string or a list of parts.")
    return "\n".join(map(_text_of_part, content))


def _text_of_part(part: Mapping[str, Any]) -> str:
    kind = part.get("type")
    text = part.get("refusal" if kind == "refusal" else "text")
    if kind not in ("text", "input_text", "output_text", "refusal") or not isinstance(text, str):
        raise BadInputError(f"Snug reads only content parts that hold text, and not this {kind!r:.80}.")
    return text
