"""A chat template may drop tools, calls, results or system messages. This module makes up for that."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, Literal, TypeAlias

from snugllm.spec.errors import BadInputError
from snugllm.text.dialects.markup import ToolSyntax
from snugllm.text.tools import to_json

Json: TypeAlias = dict[str, Any]
Render: TypeAlias = Callable[[list[Json], list[Json] | None], str]
CallForm: TypeAlias = Literal["object", "string", "content"]
"""A template takes an earlier call with its arguments as an object or as a string, or only as a message's content."""

_PROBE_TOOL = {
    "type": "function",
    "function": {"name": "probe_tool", "description": "", "parameters": {"type": "object", "properties": {}}},
}
_QUESTION = {"role": "user", "content": "Question"}


class TemplateAdapter:
    """An adapter learns what a template shows by trying it, and writes the rest into the messages' text."""

    def __init__(self, render: Render, syntax: ToolSyntax | None) -> None:
        self._render = render
        self._syntax = syntax

    @cached_property
    def shows_tools(self) -> bool:
        return "probe_tool" in self._try([_QUESTION])

    def adapt(self, messages: list[Json], tools: list[Json]) -> list[Json]:
        """Return plain messages in a form of which the template shows everything."""
        if any("tool_calls" in message for message in messages):
            messages = self._with_calls(messages, self._call_form)
        if any(message["role"] == "tool" for message in messages) and not self._shows_results:
            messages = _results_as_user(messages)
        if any(message["role"] == "system" for message in messages[1:]) and self._drops_later_system:
            messages = _with_one_system(messages)
        if tools and not self.shows_tools:
            assert self._syntax
            messages = _with_instruction(messages, _describe(tools, self._syntax))
        return messages

    @cached_property
    def _call_form(self) -> CallForm:
        """Find how the template takes calls. The trial has two rounds, since some templates get only one right."""
        messages = [_QUESTION, *_probe_round(0), *_probe_round(1)]
        expected = [_without_space(self._probe_call(number)) for number in (0, 1)]
        forms: tuple[CallForm, ...] = ("object", "string")
        for form in forms:
            shown = _without_space(self._try(self._with_calls(messages, form)))
            if "Remark" in shown and all(call in shown for call in expected):
                return form
        if self._syntax is None:
            raise BadInputError(
                "The messages hold tool calls, which this model's chat template would drop. "
                "Start the server with a --tool-call-parser or a --chat-template that suits the model."
            )
        return "content"

    def _probe_call(self, number: int) -> str:
        """Return what a prompt must show of the call in a round of the trial."""
        value = f"value{number}"
        if self._syntax is None:
            return to_json(value)
        return self._syntax.write([("probe_tool", {"key": value})], first_number=number)

    @cached_property
    def _shows_results(self) -> bool:
        messages = self._with_calls([_QUESTION, *_probe_round(0)], self._call_form)
        return "Result" in self._try(messages)

    @cached_property
    def _drops_later_system(self) -> bool:
        """Say whether the template passes over a system message that is not the first, rather than refusing it."""
        first = {"role": "system", "content": "Instruction"}
        later = {"role": "system", "content": "Afterthought"}
        shown = self._try([first, later, _QUESTION])
        return "Instruction" in shown and "Afterthought" not in shown

    def _try(self, messages: list[Json]) -> str:
        """Return the prompt for these messages, which is empty if the template refuses them."""
        try:
            return self._render(messages, [_PROBE_TOOL])
        except BadInputError:
            return ""

    def _with_calls(self, messages: list[Json], form: CallForm) -> list[Json]:
        """Return copies of the messages, with their calls in this form."""
        syntax = self._syntax
        adapted = []
        earlier_calls = 0
        new_ids: dict[str, str] = {}  # A model that numbers its calls expects its own ids back.
        for given in messages:
            message = dict(given)
            calls = [_copy_of(call, form) for call in message.pop("tool_calls", [])]
            if syntax and syntax.numbered:
                for number, call in enumerate(calls, earlier_calls):
                    new_ids[call["id"]] = syntax.call_id(call["function"]["name"], number)
                    call["id"] = new_ids[call["id"]]
            if calls and syntax and form == "content":
                named = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
                message["content"] += syntax.write(named, first_number=earlier_calls)
            elif calls:
                message["tool_calls"] = calls
            answered = str(message.get("tool_call_id"))
            if answered in new_ids:
                message["tool_call_id"] = new_ids[answered]
            adapted.append(message)
            earlier_calls += len(calls)
        return adapted


def _copy_of(call: Json, form: CallForm) -> Json:
    function = dict(call["function"])
    if form == "string":
        function["arguments"] = to_json(function["arguments"])
    return call | {"function": function}


def _without_space(text: str) -> str:
    return "".join(text.split())


def _probe_round(number: int) -> list[Json]:
    """Return a call and its result."""
    call_id = f"probe000{number}"
    function = {"name": "probe_tool", "arguments": {"key": f"value{number}"}}
    call = {"id": call_id, "type": "function", "function": function}
    return [
        {"role": "assistant", "content": "Remark", "tool_calls": [call]},
        {"role": "tool", "content": "Result", "tool_call_id": call_id},
    ]


def _results_as_user(messages: list[Json]) -> list[Json]:
    adapted = []
    for are_results, group in groupby(messages, key=lambda message: message["role"] == "tool"):
        if are_results:
            results = [f"<tool_response>\n{message['content']}\n</tool_response>" for message in group]
            adapted.append({"role": "user", "content": "\n".join(results)})
        else:
            adapted += group
    return adapted


def _with_one_system(messages: list[Json]) -> list[Json]:
    """Join all the system messages into one, which comes first."""
    systems = [message for message in messages if message["role"] == "system"]
    others = [message for message in messages if message["role"] != "system"]
    content = "\n\n".join(message["content"] for message in systems)
    return [systems[0] | {"content": content}, *others]


def _with_instruction(messages: list[Json], instruction: str) -> list[Json]:
    """Add a text to the opening system message, or make one of it."""
    first, *others = messages
    if first["role"] != "system":
        return [{"role": "system", "content": instruction}, *messages]
    return [{"role": "system", "content": f"{first['content']}\n\n{instruction}"}, *others]


def _describe(tools: Sequence[Json], syntax: ToolSyntax) -> str:
    """Describe tools in the layout that DeepSeek, whose templates show none, gives for V3.1."""
    paragraphs = ["## Tools\nThese tools are at your disposal."]
    for tool in tools:
        function = tool["function"]
        paragraphs.append(f"### {function['name']}\nDescription: {function['description']}")
        paragraphs.append(f"Parameters: {to_json(function['parameters'])}")
    rule = "Use a name from this list, with arguments that fit its parameters. Write one call or more exactly so:"
    example = syntax.write([("tool_name", {"parameter_name": "value"}), ("other_tool_name", {})])
    paragraphs.append(f"{rule}\n{example}")
    return "\n\n".join(paragraphs)
