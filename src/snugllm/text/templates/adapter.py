"""Items become the messages that a chat template reads, in a shape of which it drops, misplaces or refuses nothing."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Literal, TypeAlias

from snugllm.text.dialects.markup import CallSyntax, ToolSyntax
from snugllm.text.dialects.syntaxes import TOOL_SYNTAXES
from snugllm.text.items import ConversationItem, PromptItem, ResultItem
from snugllm.text.templates import reshaping
from snugllm.text.templates.rendering import ChatTemplate
from snugllm.text.templates.reshaping import REASONING_NAMES, Json
from snugllm.text.tokenising.escaping import Escaper
from snugllm.text.tools import to_json

Reshape: TypeAlias = Callable[[list[Json]], list[Json]]
CallForm: TypeAlias = Literal["object", "string", "content"]
"""A template takes an earlier call with its arguments as an object or as a string, or only as a message's content."""

_QUESTION = {"role": "user", "content": "Question"}
_READABLE_SYNTAX = TOOL_SYNTAXES["hermes"]  # It shows earlier calls to a model that makes none.


class TemplateAdapter:
    """An adapter learns what a template shows by trying it, and writes the rest into the messages' text."""

    def __init__(self, template: ChatTemplate, syntax: CallSyntax | None, escape: Escaper) -> None:
        self._template = template
        self._syntax = syntax
        self._escape = escape

    @cached_property
    def shows_tools(self) -> bool:
        return "probe_tool" in self._try([_QUESTION])

    def adapt(self, items: Sequence[ConversationItem], tools: list[Json]) -> list[Json]:
        """Return escaped messages of which the template shows everything. The tools must have been escaped."""
        messages: list[Json] = self._escape([_as_message(item) for item in items])
        if any(message["role"] == "developer" for message in messages) and not self._knows_developer:
            messages = reshaping.with_developer_as_system(messages)
        if any("tool_calls" in message for message in messages):
            messages = self._with_calls(messages, self._call_form)
            for reshape in self._reshapings_of_calls:
                messages = reshape(messages)
        if any(message["role"] == "tool" for message in messages):
            if not self._shows_results:
                messages = reshaping.with_results_as_user(messages)
            elif self._stray_result == "dropped":
                messages = reshaping.with_results_as_user(messages, only_strays=True)
            elif self._stray_result == "refused":
                messages = reshaping.with_opening_results_as_user(messages)
        if any(message["role"] == "system" for message in messages[1:]) and self._takes_one_system:
            messages = reshaping.with_one_system(messages)
        if tools and self._syntax and not self.shows_tools:
            messages = reshaping.with_instruction(messages, _describe(tools, self._syntax))
        return messages

    def adapt_tools(self, tools: list[Json]) -> list[Json] | None:
        """Return the tools as the template takes them, or None if it is to get none."""
        if not tools or not self.shows_tools:
            return None
        if self._takes_any_default:
            return tools
        return [reshaping.with_defaults_as_text(tool) for tool in tools]

    @cached_property
    def _takes_any_default(self) -> bool:
        """gpt-oss's template adds the default of an `enum` to a string, and fails if it is a number."""
        tool = _probe_tool(size={"type": "integer", "enum": [1, 2], "default": 1})
        return bool(self._template.try_out([_QUESTION], [tool]))

    @cached_property
    def _knows_developer(self) -> bool:
        """Say whether the template names that role, and makes something else of it than of the system's."""
        if not re.search("""["']developer["']""", self._template.source):
            return False
        for rest in ([_QUESTION], []):
            as_developer = self._try([{"role": "developer", "content": "Instruction"}, *rest])
            if as_developer:
                return as_developer != self._try([{"role": "system", "content": "Instruction"}, *rest])
        return False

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
        return "content"

    def _probe_call(self, number: int) -> str:
        """Return what a prompt must show of the call in a round of the trial."""
        value = f"value{number}"
        if self._syntax is None:
            return to_json(value)
        return self._syntax.write([("probe_tool", {"key": value})], first_number=number)

    @cached_property
    def _reshapings_of_calls(self) -> list[Reshape]:
        """Find what it takes to show all of a message that has reasoning, content and several calls."""
        if self._call_form == "content":
            return []
        call, result = self._with_calls(_probe_round(0), self._call_form)
        other_call, other_result = self._with_calls(_probe_round(1), self._call_form)

        def shown(turn: list[Json], reshapings: list[Reshape]) -> str:
            for reshape in reshapings:
                turn = reshape(turn)
            return _without_space(self._try([_QUESTION, *turn]))

        reshapings: list[Reshape] = []
        # Gemma 4's templates put a call's content after its results, and end the turn there. gpt-oss's refuses it.
        remarked = [call | dict.fromkeys(REASONING_NAMES, "Thought"), result]
        if not re.search("Remark.*Result", shown(remarked, [])):
            if f"Remark{_without_space(self._probe_call(0))}" in shown(remarked, [reshaping.with_remarks_apart]):
                reshapings.append(reshaping.with_remarks_apart)
            elif re.search("Remark.*Result", shown(remarked, [reshaping.with_remarks_as_reasoning])):
                reshapings.append(reshaping.with_remarks_as_reasoning)

        several = [call | {"tool_calls": call["tool_calls"] + other_call["tool_calls"]}, result, other_result]
        if "value1" not in shown(several, reshapings):
            reshapings.append(reshaping.with_single_calls)
        return reshapings

    @cached_property
    def _shows_results(self) -> bool:
        messages = self._with_calls([_QUESTION, *_probe_round(0)], self._call_form)
        return "Result" in self._try(messages)

    @cached_property
    def _stray_result(self) -> Literal["shown", "dropped", "refused"]:
        """Find what becomes of a result that follows no call."""
        _, result = _probe_round(0)
        prompt = self._try([_QUESTION, result])
        if not prompt:
            return "refused"
        return "shown" if "Result" in prompt else "dropped"

    @cached_property
    def _takes_one_system(self) -> bool:
        """Say whether the template shows the first system message, and drops or refuses any other."""
        first = {"role": "system", "content": "Instruction"}
        later = {"role": "system", "content": "Afterthought"}
        shows_first = "Instruction" in self._try([first, _QUESTION])
        return shows_first and "Afterthought" not in self._try([first, later, _QUESTION])

    def _try(self, messages: list[Json]) -> str:
        return self._template.try_out(messages, [_probe_tool()])

    def _with_calls(self, messages: list[Json], form: CallForm) -> list[Json]:
        """Return copies of the messages, with their calls in this form."""
        syntax = self._syntax
        adapted = []
        earlier_calls = 0
        new_ids: dict[str, str] = {}  # A model that numbers its calls expects its own ids back.
        for given in messages:
            message = dict(given)
            calls = [_copy_of(call, form) for call in message.pop("tool_calls", [])]
            if isinstance(syntax, ToolSyntax) and syntax.numbered:
                for number, call in enumerate(calls, earlier_calls):
                    new_ids[call["id"]] = syntax.call_id(call["function"]["name"], number)
                    call["id"] = new_ids[call["id"]]
            if calls and form == "content":
                named = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
                message["content"] += (syntax or _READABLE_SYNTAX).write(named, first_number=earlier_calls)
            elif calls:
                message["tool_calls"] = calls
            answered = str(message.get("tool_call_id"))
            if answered in new_ids:
                message["tool_call_id"] = new_ids[answered]
            adapted.append(message)
            earlier_calls += len(calls)
        return adapted


def _as_message(item: ConversationItem) -> Json:
    """Return a plain message: its content is a string, its arguments are objects, its reasoning has all its names."""
    if isinstance(item, PromptItem):
        return {"role": item.role, "content": item.text, **item.extras}
    if isinstance(item, ResultItem):
        answered = {} if item.call_id is None else {"tool_call_id": item.call_id}
        return {"role": "tool", "content": item.text, **answered, **item.extras}
    message = {"role": "assistant", "content": item.text, **item.extras}
    if item.calls:
        message["tool_calls"] = [call.for_template() for call in item.calls]
    if item.reasoning:
        message |= dict.fromkeys(REASONING_NAMES, item.reasoning)
    return message


def _copy_of(call: Json, form: CallForm) -> Json:
    function = dict(call["function"])
    if form == "string":
        function["arguments"] = to_json(function["arguments"])
    return call | {"function": function}


def _without_space(text: str) -> str:
    return "".join(text.split())


def _probe_tool(**properties: Json) -> Json:
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": "probe_tool", "description": "", "parameters": parameters}}


def _probe_round(number: int) -> list[Json]:
    """Return a call and its result."""
    call_id = f"probe000{number}"
    function = {"name": "probe_tool", "arguments": {"key": f"value{number}"}}
    call = {"id": call_id, "type": "function", "function": function}
    return [
        {"role": "assistant", "content": "Remark", "tool_calls": [call]},
        {"role": "tool", "content": "Result", "tool_call_id": call_id},
    ]


def _describe(tools: Sequence[Json], syntax: CallSyntax) -> str:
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
