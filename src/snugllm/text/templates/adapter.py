"""Rendering tools, calls and results with a template that may know nothing of some of them."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, Literal, TypeAlias

from snugllm.spec.errors import BadInputError
from snugllm.spec.syntaxes import ToolSyntax
from snugllm.text.tools import to_json

Json: TypeAlias = dict[str, Any]
Render: TypeAlias = Callable[[list[Json], list[Json] | None], str]
CallForm: TypeAlias = Literal["object", "string", "content"]

_PROBE_TOOL = {
    "type": "function",
    "function": {"name": "probe_tool", "description": "", "parameters": {"type": "object", "properties": {}}},
}
_QUESTION = {"role": "user", "content": "Question"}


class ToolTemplate:
    """It learns what the template shows by trying it, and writes the rest into the messages' text."""

    def __init__(self, render: Render, syntax: ToolSyntax | None) -> None:
        self._render, self._syntax = render, syntax

    @cached_property
    def shows_tools(self) -> bool:
        return "probe_tool" in self._try([_QUESTION])

    def adapt(self, messages: list[Json], tools: list[Json]) -> list[Json]:
        """From plain messages."""
        if any("tool_calls" in message for message in messages):
            messages = self._with_calls(messages, self._call_form)
        if any(message["role"] == "tool" for message in messages) and not self._shows_results:
            messages = _results_as_user(messages)
        if tools and not self.shows_tools:
            assert self._syntax
            opening, rest = (messages[:1], messages[1:]) if messages[0]["role"] == "system" else ([], messages)
            texts = [*(message["content"] for message in opening), _describe(tools, self._syntax)]
            messages = [{"role": "system", "content": "\n\n".join(texts)}, *rest]
        return messages

    @cached_property
    def _call_form(self) -> CallForm:
        """Two rounds, since some templates get only the first right."""
        messages = [_QUESTION, *_probe_round(0), *_probe_round(1)]
        expected = [to_json(f"value{number}") for number in range(2)]
        if self._syntax:
            expected = [self._syntax.write([("probe_tool", {"key": f"value{n}"})], n) for n in range(2)]
        forms: tuple[CallForm, ...] = ("object", "string")
        for form in forms:
            shown = "".join(self._try(self._with_calls(messages, form)).split())
            if "Remark" in shown and all("".join(call.split()) in shown for call in expected):
                return form
        if self._syntax is None:
            raise BadInputError(
                "The messages hold tool calls, which this model's chat template would drop. "
                "Start the server with a --tool-call-parser or a --chat-template that suits the model."
            )
        return "content"

    @cached_property
    def _shows_results(self) -> bool:
        return "Result" in self._try(self._with_calls([_QUESTION, *_probe_round(0)], self._call_form))

    def _try(self, messages: list[Json]) -> str:
        try:
            return self._render(messages, [_PROBE_TOOL])
        except BadInputError:
            return ""

    def _with_calls(self, messages: list[Json], form: CallForm) -> list[Json]:
        syntax, adapted, count = self._syntax, [], 0
        new_ids: dict[str, str] = {}  # A model that numbers its calls expects its own ids back.
        for message in map(dict, messages):
            calls = [call | {"function": dict(call["function"])} for call in message.pop("tool_calls", [])]
            for number, call in enumerate(calls, count):
                if syntax and syntax.numbered:
                    new_ids[call["id"]] = syntax.call_id(call["function"]["name"], number)
                    call["id"] = new_ids[call["id"]]
                if form == "string":
                    call["function"]["arguments"] = to_json(call["function"]["arguments"])
            if calls and syntax and form == "content":
                pairs = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
                message["content"] += syntax.write(pairs, count)
            elif calls:
                message["tool_calls"] = calls
            if (answered := str(message.get("tool_call_id"))) in new_ids:
                message["tool_call_id"] = new_ids[answered]
            adapted.append(message)
            count += len(calls)
        return adapted


def _probe_round(number: int) -> list[Json]:
    function, call_id = {"name": "probe_tool", "arguments": {"key": f"value{number}"}}, f"probe000{number}"
    call = {"id": call_id, "type": "function", "function": function}
    return [
        {"role": "assistant", "content": "Remark", "tool_calls": [call]},
        {"role": "tool", "content": "Result", "tool_call_id": call_id},
    ]


def _results_as_user(messages: list[Json]) -> list[Json]:
    adapted = []
    for are_results, group in groupby(messages, key=lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in group)
            adapted.append({"role": "user", "content": "\n".join(results)})
        else:
            adapted += group
    return adapted


def _describe(tools: Sequence[Json], syntax: ToolSyntax) -> str:
    """In the layout that DeepSeek, whose templates show no tools, gives for V3.1."""
    entries = (
        f"### {function['name']}\nDescription: {function['description']}\n\n"
        f"Parameters: {to_json(function['parameters'])}"
        for function in (tool["function"] for tool in tools)
    )
    example = syntax.write([("tool_name", {"parameter_name": "value"}), ("other_tool_name", {})])
    rule = "Use a name from this list, with arguments that fit its parameters. Write one call or more exactly so:"
    return "\n\n".join(["## Tools\nThese tools are at your disposal.", *entries, f"{rule}\n{example}"])
