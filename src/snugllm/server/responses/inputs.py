"""These are the entries of a request's `input`, and each gives the item of a conversation that it means."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from snugllm.server.requests.fields import Fields
from snugllm.server.responses.sealing import unseal
from snugllm.server.responses.tools import full_name
from snugllm.text.custom_tools import as_arguments
from snugllm.text.items import AnswerItem, CallItem, PromptItem, ReasoningItem, ResultItem, said_by
from snugllm.text.messages import read_parts

_Content = str | Annotated[list[dict[str, Any]], Field(fail_fast=True)]


class InputMessage(Fields):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content

    def item(self) -> PromptItem | AnswerItem:
        return said_by(self.role, read_parts(self.content))


class ReasoningPart(Fields):
    text: str


class InputReasoning(Fields):
    type: Literal["reasoning"]
    content: list[ReasoningPart] = Field([], fail_fast=True)
    encrypted_content: str = ""
    summary: list[ReasoningPart] = Field([], fail_fast=True)

    def item(self) -> ReasoningItem:
        """Clients differ in the field that they keep."""
        content = "\n".join(part.text for part in self.content)
        summary = "\n".join(part.text for part in self.summary)
        return ReasoningItem(content or unseal(self.encrypted_content) or summary)


class InputCall(Fields):
    """A function's call has `arguments`, and a custom tool's has `input`."""

    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    text: str = Field(validation_alias=AliasChoices("arguments", "input"))

    def item(self) -> CallItem:
        arguments = self.text if self.type == "function_call" else as_arguments(self.text)
        return CallItem.parse(call_id=self.call_id, name=full_name(self.namespace, self.name), arguments=arguments)


class InputResult(Fields):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: _Content

    def item(self) -> ResultItem:
        return ResultItem(self.call_id, read_parts(self.output))


def _typed(entry: Any) -> Any:
    """A message may leave its type out, and so may a reference, which is a bare id."""
    if not isinstance(entry, dict):
        return entry
    kind = entry.get("type") or ("item_reference" if "id" in entry and "role" not in entry else "message")
    if kind == "item_reference":
        raise ValueError("Snug stores no conversations, so it cannot look an item up. Set store to false.")
    return entry | {"type": kind}


InputEntry = Annotated[
    InputMessage | InputReasoning | InputCall | InputResult,
    Field(discriminator="type"),
    BeforeValidator(_typed),
]
