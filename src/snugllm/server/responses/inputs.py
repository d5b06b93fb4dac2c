"""These are the entries of a request's `input`, and each gives the items of a conversation that it means."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Discriminator, Field, Tag

from snugllm.server.requests.fields import Fields
from snugllm.server.requests.left_out import warn_of_left_out_steps
from snugllm.server.responses.sealing import unseal
from snugllm.server.responses.tools import full_name
from snugllm.text.attachments import Attachment
from snugllm.text.custom_tools import as_arguments
from snugllm.text.items import CallItem, LooseItem, PromptItem, ReasoningItem, ResultItem, said_by
from snugllm.text.messages import read_parts

_BUILT_IN_TOOLS = ("shell", "local_shell", "apply_patch", "computer")  # OpenAI defines these, and the client runs them.
_COMPACTED = "[A summary of the earlier conversation was here. You cannot read it, because it is encrypted.]"

_Content = str | Annotated[list[dict[str, Any]], Field(fail_fast=True)]


class InputMessage(Fields):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content

    def items(self) -> Iterator[LooseItem]:
        yield said_by(self.role, read_parts(self.content))


class ReasoningPart(Fields):
    text: str


class InputReasoning(Fields):
    content: list[ReasoningPart] = Field([], fail_fast=True)
    encrypted_content: str = ""
    summary: list[ReasoningPart] = Field([], fail_fast=True)

    def items(self) -> Iterator[LooseItem]:
        """Clients differ in the field that they keep."""
        content = "\n".join(part.text for part in self.content)
        summary = "\n".join(part.text for part in self.summary)
        yield ReasoningItem(content or unseal(self.encrypted_content) or summary)


class InputCall(Fields):
    """A function's call has `arguments`, and a custom tool's has `input`."""

    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    text: str = Field(validation_alias=AliasChoices("arguments", "input"))

    def items(self) -> Iterator[LooseItem]:
        arguments = self.text if self.type == "function_call" else as_arguments(self.text)
        yield CallItem.parse(call_id=self.call_id, name=full_name(self.namespace, self.name), arguments=arguments)


class InputResult(Fields):
    call_id: str | None = None
    output: _Content

    def items(self) -> Iterator[LooseItem]:
        yield ResultItem(self.call_id, read_parts(self.output))


class BuiltInCall(Fields):
    """The model sees the call of a built-in tool as that of a function with the tool's name."""

    type: str
    call_id: str
    action: dict[str, Any] = Field(default_factory=dict, validation_alias=AliasChoices("action", "operation"))
    actions: list[Any] | None = None  # of a computer, which may take several at once

    def items(self) -> Iterator[LooseItem]:
        arguments = {"actions": self.actions} if self.actions else self.action
        yield CallItem.parse(call_id=self.call_id, name=self.type.removesuffix("_call"), arguments=arguments)


class BuiltInResult(Fields):
    call_id: str = Field(validation_alias=AliasChoices("call_id", "id"))
    output: Any = None
    status: str = ""

    def items(self) -> Iterator[LooseItem]:
        match self.output:
            case None | str():
                yield ResultItem(self.call_id, [self.output or self.status])
            case {"type": "computer_screenshot"}:
                yield ResultItem(self.call_id, [Attachment("input_image")])
            case _:
                yield ResultItem(self.call_id, [json.dumps(self.output, ensure_ascii=False)])


class Compaction(Fields):
    """Another provider has put this in the place of the conversation's beginning."""

    def items(self) -> Iterator[LooseItem]:
        yield PromptItem("user", [_COMPACTED])


class ForeignStep(Fields):
    """This is the work of a hosted tool, or any other entry that only another provider can read."""

    type: str

    def items(self) -> Iterator[LooseItem]:
        warn_of_left_out_steps()
        yield from ()


_TAGS = {
    "message": "message",
    "reasoning": "reasoning",
    "compaction": "compaction",
    **dict.fromkeys(("function_call", "custom_tool_call"), "call"),
    **dict.fromkeys(("function_call_output", "custom_tool_call_output"), "output"),
    **{f"{tool}_call": "built_in_call" for tool in _BUILT_IN_TOOLS},
    **{f"{tool}_call_output": "built_in_output" for tool in _BUILT_IN_TOOLS},
}


def _typed(entry: Any) -> Any:
    """A message may leave its type out, and so may a reference, which is a bare id."""
    if not isinstance(entry, dict):
        raise ValueError("Input should be a JSON object")
    kind = entry.get("type") or ("item_reference" if "id" in entry and "role" not in entry else "message")
    if kind == "item_reference":
        raise ValueError("Snug stores no conversations, so it cannot look an item up. Set store to false.")
    if kind == "compaction_trigger":
        raise ValueError("Snug does not compact conversations. Leave compaction_trigger out, and ask for a summary.")
    return entry | {"type": kind}


def _tag_of(entry: dict[str, Any]) -> str:
    """Whatever has a role and content is a message, so that no misspelt type drops what the user said."""
    other = "message" if "role" in entry and "content" in entry else "other"
    return _TAGS.get(str(entry["type"]), other)


InputEntry = Annotated[
    Annotated[InputMessage, Tag("message")]
    | Annotated[InputReasoning, Tag("reasoning")]
    | Annotated[InputCall, Tag("call")]
    | Annotated[InputResult, Tag("output")]
    | Annotated[BuiltInCall, Tag("built_in_call")]
    | Annotated[BuiltInResult, Tag("built_in_output")]
    | Annotated[Compaction, Tag("compaction")]
    | Annotated[ForeignStep, Tag("other")],
    Discriminator(_tag_of),
    BeforeValidator(_typed),
]
