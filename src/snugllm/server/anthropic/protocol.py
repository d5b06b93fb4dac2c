"""These are the requests of Anthropic's API, and each gives the conversation that it means."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag, field_validator

from snugllm.server.limits import MOST_MESSAGES
from snugllm.server.requests.chatting import ChattingBody
from snugllm.server.requests.fields import Body, Fields
from snugllm.server.requests.left_out import warn_of_left_out_steps
from snugllm.server.requests.thinking import ThinkingFields
from snugllm.server.requests.unsupported import UNSUPPORTED
from snugllm.spec.errors import BadInputError
from snugllm.spec.sampling import StructuredOutputsParams
from snugllm.text.conversation import Chat
from snugllm.text.items import (
    CallItem,
    LooseItem,
    ModelTurn,
    Part,
    PromptItem,
    ReasoningItem,
    ResultItem,
    in_turns,
    said_by,
    text_of,
)
from snugllm.text.messages import read_part, read_parts
from snugllm.text.tools import ToolUse

_BILLING = "x-anthropic-billing-header:"  # Claude Code's first system block starts so, and differs by conversation.


class TextBlock(Fields):
    type: Literal["text"]
    text: str


class ThinkingBlock(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Fields):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]

    def item(self) -> CallItem:
        return CallItem.parse(call_id=self.id, name=self.name, arguments=self.input)


class ToolResultBlock(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Annotated[list[dict[str, Any]], Field(fail_fast=True)] = ""
    is_error: bool = False

    def item(self) -> ResultItem:
        if isinstance(self.content, str):
            return ResultItem(self.tool_use_id, [f"Error: {self.content}" if self.is_error else self.content])
        parts = [_as_part(block) for block in self.content]
        return ResultItem(self.tool_use_id, ["Error:", *parts] if self.is_error else parts)


class OtherBlock(Fields):
    """This is a picture, a document, or any other block that may stand in a history."""

    type: str


def _as_part(block: dict[str, Any]) -> Part:
    """Give a block's text if it has any, and otherwise an attachment."""
    match block:
        case {"type": "compaction"}:
            return str(block.get("content") or "")
        case {"type": "tool_reference", "tool_name": str(name)}:
            return f"The tool {name} can now be called."
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return text
        case {"type": "document", "source": {"type": "content", "content": content}}:
            return text_of(read_parts(content))
        case {"type": "search_result", "title": str(title), "source": str(source), "content": content}:
            return f"{title} ({source})\n{text_of(read_parts(content))}"
    return read_part(block)


def _is_hosted(block: OtherBlock) -> bool:
    """Say whether a block is the call or the result of a tool that Anthropic runs, such as `server_tool_use`."""
    return block.type.endswith(("_tool_use", "_tool_result", "_tool_listing"))


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _tag_of(block: Any) -> str:
    kind = block.get("type") if isinstance(block, dict) else None
    if kind == "redacted_thinking":
        return "thinking"
    return str(kind) if kind in ("text", "thinking", "tool_use", "tool_result") else "other"


_Block = Annotated[
    Annotated[TextBlock, Tag("text")]
    | Annotated[ThinkingBlock, Tag("thinking")]
    | Annotated[ToolUseBlock, Tag("tool_use")]
    | Annotated[ToolResultBlock, Tag("tool_result")]
    | Annotated[OtherBlock, Tag("other")],
    Discriminator(_tag_of),
]


class Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_Block], Field(fail_fast=True), BeforeValidator(_as_blocks)]

    def items(self) -> Iterator[LooseItem]:
        """Results come first, whatever the order of the blocks, and all the text is one item."""
        results = [block.item() for block in self.content if isinstance(block, ToolResultBlock)]
        yield from results
        if results and len(results) == len(self.content):
            return
        yield from (ReasoningItem(block.thinking) for block in self.content if isinstance(block, ThinkingBlock))
        yield said_by(self.role, [part for part in self._parts() if part])
        yield from (block.item() for block in self.content if isinstance(block, ToolUseBlock))

    def _parts(self) -> Iterator[Part]:
        for block in self.content:
            if isinstance(block, OtherBlock) and _is_hosted(block):
                warn_of_left_out_steps()
            elif isinstance(block, TextBlock | OtherBlock):
                yield _as_part(dict(block))


class ToolDefinition(Fields):
    type: str = "custom"
    name: str
    description: str = ""
    input_schema: dict[str, Any] | None = None
    strict: bool = False

    def as_openai(self) -> dict[str, Any]:
        if self.type != "custom":
            raise BadInputError(f"Snug does not support the tool type {self.type!r:.80}. Give tools an input_schema.")
        about = {"name": self.name, "description": self.description}
        return {"function": {**about, "parameters": self.input_schema, "strict": self.strict}}


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def as_openai(self) -> Any:
        if self.type == "tool":
            return {"function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class Format(Fields):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Fields):
    effort: str | None = None
    format: Format | None = None


def _without_billing(system: list[TextBlock]) -> Iterator[str]:
    """Leave out the line that would keep all that follows it from the prefix cache."""
    for block in system:
        if not block.text.startswith(_BILLING):
            yield block.text
        elif rest := block.text.partition("\n")[2]:  # A proxy has joined the blocks.
            yield rest


class CountRequest(Body, ThinkingFields):
    unsupported: ClassVar = {"mcp_servers": ([],), "container": ()}

    messages: list[Message] = Field(fail_fast=True, min_length=1, max_length=MOST_MESSAGES)
    system: Annotated[list[TextBlock], Field(fail_fast=True), BeforeValidator(_as_blocks)] = Field(default_factory=list)
    tools: list[ToolDefinition] = Field([], fail_fast=True)
    tool_choice: ToolChoice = ToolChoice()
    output_config: OutputConfig = OutputConfig()
    output_format: Format | None = None  # the older place of output_config.format

    @field_validator("model")
    @classmethod
    def _take_claude_for_served(cls, name: str | None) -> str | None:
        """Claude Code asks for several of Anthropic's models, unless it is told another name for each."""
        return None if name and name.startswith("claude-") else name

    @property
    def _wanted_format(self) -> Format | None:
        return self.output_config.format or self.output_format

    def chat(self) -> Chat:
        blocks, turns = self._system_and_turns()
        system = "\n".join(_without_billing(blocks))
        loose: list[LooseItem] = [PromptItem("system", [system])] if system else []
        loose += [item for message in turns for item in message.items()]
        items = in_turns(loose)
        tools = [tool.as_openai() for tool in self.tools]
        choice = self.tool_choice
        wanted = self._wanted_format
        variables = self.template_variables()
        if self.output_config.effort:
            variables.setdefault("reasoning_effort", self.output_config.effort)
        return Chat(
            items=items,
            tools=ToolUse.parse(tools, choice.as_openai(), parallel=not choice.disable_parallel_tool_use),
            variables=variables,
            thinking=bool(self.thinks()),
            continue_final_message=isinstance(items[-1], ModelTurn) and bool(items[-1].text),
            output=StructuredOutputsParams(json=wanted.schema_) if wanted else None,
        )

    def _system_and_turns(self) -> tuple[list[TextBlock], list[Message]]:
        """Claude Code describes its environment after the first question. Before it, conversations share its pages."""
        is_claude_code = any(block.text.startswith(_BILLING) for block in self.system)
        if is_claude_code and [message.role for message in self.messages[:2]] == ["user", "system"]:
            question, environment, *rest = self.messages
            blocks = [block for block in environment.content if isinstance(block, TextBlock)]
            if len(blocks) == len(environment.content):
                return [*self.system, *blocks], [question, *rest]
        return self.system, self.messages


class MessagesRequest(CountRequest, ChattingBody):
    unsupported: ClassVar = UNSUPPORTED | {
        "parallel_tool_calls": (True,),
        "add_generation_prompt": (True,),
        "continue_final_message": (False,),
        "add_special_tokens": (False,),
    }

    max_tokens: int

    def _constraints(self) -> Iterator[dict[str, Any]]:
        yield from super()._constraints()
        wanted = self._wanted_format
        if wanted:
            yield {"json": wanted.schema_}
