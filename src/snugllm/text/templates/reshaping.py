"""These functions put plain messages into the shapes that some chat templates need."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import groupby, takewhile
from typing import Any, TypeAlias

from snugllm.text.tools import quoted_result, to_json

REASONING_NAMES = ("reasoning_content", "reasoning", "thinking")  # Templates differ in the one that they read.

Json: TypeAlias = dict[str, Any]


def with_remarks_apart(messages: list[Json]) -> list[Json]:
    """Make a message of its own of the reasoning and the content that come before calls."""

    def apart(message: Json) -> list[Json]:
        remark = {key: value for key, value in message.items() if key != "tool_calls"}
        return [remark, _only_calls(message["tool_calls"])]

    return _with_remarks(messages, apart)


def with_remarks_as_reasoning(messages: list[Json]) -> list[Json]:
    """Move the content that comes before calls to the end of their reasoning."""

    def as_reasoning(message: Json) -> list[Json]:
        reasoning = "\n\n".join(filter(None, [message.get("reasoning"), message["content"]]))
        return [message | {"content": ""} | dict.fromkeys(REASONING_NAMES, reasoning)]

    return _with_remarks(messages, as_reasoning)


def _with_remarks(messages: list[Json], rewrite: Callable[[Json], list[Json]]) -> list[Json]:
    """Rewrite each message that has both content and calls."""
    adapted = []
    for message in messages:
        has_remark = message.get("tool_calls") and message["content"]
        adapted += rewrite(message) if has_remark else [message]
    return adapted


def with_single_calls(messages: list[Json]) -> list[Json]:
    """Give each call a message of its own, which its result follows."""
    adapted = []
    place = 0
    while place < len(messages):
        message = messages[place]
        place += 1
        if len(message.get("tool_calls", ())) < 2:
            adapted.append(message)
            continue
        following = (messages[later] for later in range(place, len(messages)))
        results = list(takewhile(_is_result, following))
        adapted += _in_pairs(message, results)
        place += len(results)
    return adapted


def _in_pairs(message: Json, results: list[Json]) -> Iterator[Json]:
    """Yield calls and results in turn. Results that name none of the calls answer those that have no other."""
    calls = message["tool_calls"]
    ids = {call["id"] for call in calls}
    answers: dict[str, list[Json]] = {}
    strays = []
    for result in results:
        answered = str(result.get("tool_call_id"))
        if answered in ids and len(ids) == len(calls):
            answers.setdefault(answered, []).append(result)
        else:
            strays.append(result)
    strays.reverse()
    for number, call in enumerate(calls):
        yield _only_calls([call]) if number else message | {"tool_calls": [call]}
        if call["id"] in answers:
            yield from answers[call["id"]]
        elif strays:
            yield strays.pop()
    yield from reversed(strays)


def with_developer_as_system(messages: list[Json]) -> list[Json]:
    return [message | {"role": "system"} if message["role"] == "developer" else message for message in messages]


def with_results_as_user(messages: list[Json], *, only_strays: bool = False) -> list[Json]:
    """Put results into a user's message. A stray one does not follow calls, as when a history has been cut short."""
    adapted: list[Json] = []
    for are_results, group in groupby(messages, key=_is_result):
        follows_calls = bool(adapted) and "tool_calls" in adapted[-1]
        if are_results and not (only_strays and follows_calls):
            adapted.append(_as_user(group))
        else:
            adapted += group
    return adapted


def with_opening_results_as_user(messages: list[Json]) -> list[Json]:
    """Do so for the results that come before the model's first turn, whose calls have been cut from the history."""
    opening = list(takewhile(lambda message: message["role"] != "assistant", messages))
    return [*with_results_as_user(opening, only_strays=True), *messages[len(opening) :]]


def with_one_system(messages: list[Json]) -> list[Json]:
    """Join all the system messages into one, which comes first."""
    systems = [message for message in messages if message["role"] == "system"]
    others = [message for message in messages if message["role"] != "system"]
    content = "\n\n".join(message["content"] for message in systems)
    return [systems[0] | {"content": content}, *others]


def with_instruction(messages: list[Json], instruction: str) -> list[Json]:
    """Add a text to the opening system message, or make one of it."""
    first, *others = messages
    if first["role"] != "system":
        return [{"role": "system", "content": instruction}, *messages]
    return [{"role": "system", "content": f"{first['content']}\n\n{instruction}"}, *others]


def with_defaults_as_text(tool: Json) -> Json:
    """Write the defaults of a tool's choices as text."""
    function = tool["function"]
    properties = function["parameters"].get("properties")
    if not isinstance(properties, Mapping):
        return tool
    adapted = dict(properties)
    for key, schema in properties.items():
        is_choice = isinstance(schema, Mapping) and (schema.get("enum") or schema.get("oneOf"))
        if is_choice and not isinstance(schema.get("default", ""), str):
            adapted[key] = {**schema, "default": to_json(schema["default"])}
    parameters = {**function["parameters"], "properties": adapted}
    return tool | {"function": function | {"parameters": parameters}}


def _is_result(message: Json) -> bool:
    return bool(message["role"] == "tool")


def _as_user(results: Iterable[Json]) -> Json:
    texts = [quoted_result(result["content"]) for result in results]
    return {"role": "user", "content": "\n".join(texts)}


def _only_calls(calls: list[Json]) -> Json:
    return {"role": "assistant", "content": "", "tool_calls": calls}
