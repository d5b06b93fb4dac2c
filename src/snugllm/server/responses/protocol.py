"""This is the request of the Responses API, which gives the conversation that it means."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, field_validator

from snugllm.server.limits import MOST_MESSAGES
from snugllm.server.requests.chatting import ChattingBody
from snugllm.server.requests.fields import Fields
from snugllm.server.requests.thinking import ThinkingFields
from snugllm.server.requests.unsupported import UNSUPPORTED
from snugllm.server.responses.inputs import InputEntry
from snugllm.server.responses.tools import AllowedTools, NamedTool, OfferedTool
from snugllm.spec.errors import BadInputError
from snugllm.text.conversation import Chat
from snugllm.text.items import PromptItem, in_turns
from snugllm.text.tools import MOST_TOOLS, ToolUse, require_few_tools


def _as_entries(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    schema_: dict[str, Any] | None = Field(None, alias="schema")

    def constraints(self) -> Iterator[dict[str, Any]]:
        if self.type == "json_object":
            yield {"json_object": True}
        elif self.type == "json_schema":
            if self.schema_ is None:
                raise BadInputError("A text.format of type json_schema needs a schema.")
            yield {"json": self.schema_}


class TextSettings(Fields):
    unsupported: ClassVar = {"verbosity": ("medium",)}

    format: TextFormat = TextFormat(type="text", schema=None)


class ResponsesRequest(ChattingBody, ThinkingFields):
    unsupported: ClassVar = UNSUPPORTED | {
        "messages": (),
        "prompt": (),
        "background": (False,),
        "truncation": ("disabled",),
        "context_management": ([],),
        "add_generation_prompt": (True,),
        "continue_final_message": (False,),
        "add_special_tokens": (False,),
    }

    # These come first, so that a request which leans on them hears why it is refused.
    previous_response_id: Any = None
    conversation: Any = None

    instructions: str | None = None
    input: Annotated[
        list[InputEntry], Field(fail_fast=True, min_length=1, max_length=MOST_MESSAGES), BeforeValidator(_as_entries)
    ]
    tools: list[OfferedTool] = Field([], fail_fast=True, max_length=MOST_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    text: TextSettings = TextSettings()
    include: list[str] = Field([], fail_fast=True)
    metadata: dict[str, Any] = Field(default_factory=dict)

    @field_validator("previous_response_id", "conversation")
    @classmethod
    def _refuse_stored(cls, _: Any) -> None:
        raise ValueError("Snug stores no conversations. Leave this out, and send the earlier items in input.")

    @field_validator("tools", mode="before")
    @classmethod
    def _count_members(cls, tools: Any) -> Any:
        """Count before the tools are checked, which takes seconds for as many as namespaces can hold."""
        if isinstance(tools, list):
            members = [tool.get("tools") for tool in tools if isinstance(tool, dict)]
            require_few_tools(sum(len(each) for each in members if isinstance(each, list)))
        return tools

    @field_validator("include")
    @classmethod
    def _refuse_logprobs(cls, include: list[str]) -> list[str]:
        if "message.output_text.logprobs" in include:
            raise ValueError("This route gives no log-probabilities. Use /v1/chat/completions for them.")
        return include

    def named_tools(self) -> list[NamedTool]:
        """Return the tools, with those of namespaces among them."""
        return [member for tool in self.tools for member in tool.members()]

    def chat(self) -> Chat:
        instructions = [PromptItem("system", [self.instructions])] if self.instructions else []
        items = [item for entry in self.input for item in entry.items()]
        if not items:
            raise BadInputError("input holds only steps of another provider's, which Snug leaves out. Add a message.")
        tools = [tool.for_chat() for tool in self.named_tools()]
        choice = self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.for_chat()
        return Chat(
            items=in_turns([*instructions, *items]),
            tools=ToolUse.parse(tools, choice, parallel=self.parallel_tool_calls),
            variables=self.template_variables(),
            thinking=self.thinks(),
        )

    def _constraints(self) -> Iterator[dict[str, Any]]:
        yield from super()._constraints()
        yield from self.text.format.constraints()
