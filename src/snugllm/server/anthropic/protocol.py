"""These are the requests of Anthropic's API, and each gives the conversation that it means."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from snugllm.server.limits import MOST_MESSAGES
from snugllm.server.requests.fields import Body, Fields
from snugllm.server.requests.generating import GeneratingBody
from snugllm.server.requests.thinking import Thinking, ThinkingFields
from snugllm.server.requests.unsupported import UNSUPPORTED
from snugllm.spec.errors import BadInputError
from snugllm.spec.sampling import SamplingParams
from snugllm.text.chat import Chat
from snugllm.text.conversation import text_of
from snugllm.text.frontend import Frontend, Prompt
from snugllm.text.tools import ToolUse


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


class ToolResultBlock(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Annotated[list[dict[str, Any]], Field(fail_fast=True)] = ""
    is_error: bool = False


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


_Block = Annotated[TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")]


class Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_Block], Field(fail_fast=True), BeforeValidator(_as_blocks)]

    def as_openai(self) -> Iterator[dict[str, Any]]:
        """Yield the message in OpenAI's form, in which each result is a message of its own."""
        results = [block for block in self.content if isinstance(block, ToolResultBlock)]
        for result in results:
            content = ("Error: " if result.is_error else "") + text_of(result.content)
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
        if not results or len(results) < len(self.content):
            uses = [block for block in self.content if isinstance(block, ToolUseBlock)]
            yield {
                "role": self.role,
                "content": "\n".join(block.text for block in self.content if isinstance(block, TextBlock)),
                "reasoning": "".join(block.thinking for block in self.content if isinstance(block, ThinkingBlock))
                or None,
                "tool_calls": [{"id": use.id, "function": {"name": use.name, "arguments": use.input}} for use in uses],
            }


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


class BudgetedThinking(Thinking):
    """This API requires `budget_tokens` of its clients, so it is taken, although it is not applied."""

    unsupported: ClassVar = {}


class Format(Fields):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(Fields):
    effort: str | None = None
    format: Format | None = None


class CountRequest(Body, ThinkingFields):
    unsupported: ClassVar = {"mcp_servers": ([],), "container": ()}

    messages: list[Message] = Field(fail_fast=True, min_length=1, max_length=MOST_MESSAGES)
    system: Annotated[list[TextBlock], Field(fail_fast=True), BeforeValidator(_as_blocks)] = Field(default_factory=list)
    tools: list[ToolDefinition] = Field([], fail_fast=True)
    tool_choice: ToolChoice = ToolChoice()
    thinking: BudgetedThinking = BudgetedThinking()
    output_config: OutputConfig = OutputConfig()

    def chat(self) -> Chat:
        system = "\n".join(block.text for block in self.system)
        messages = [{"role": "system", "content": system}] if system else []
        messages += [each for message in self.messages for each in message.as_openai()]
        tools = [tool.as_openai() for tool in self.tools]
        choice = self.tool_choice
        variables = self.template_variables()
        if self.output_config.effort:
            variables.setdefault("reasoning_effort", self.output_config.effort)
        return Chat(
            messages=messages,
            tools=ToolUse.parse(tools, choice.as_openai(), parallel=not choice.disable_parallel_tool_use),
            variables=variables,
            thinking=bool(self.thinks()),
            continue_final_message=messages[-1]["role"] == "assistant" and bool(messages[-1]["content"]),
        )


class MessagesRequest(CountRequest, GeneratingBody):
    unsupported: ClassVar = UNSUPPORTED | {
        "parallel_tool_calls": (True,),
        "add_generation_prompt": (True,),
        "continue_final_message": (False,),
        "add_special_tokens": (False,),
    }
    # max_tokens is required here, so agents send a large one whatever the prompt's length.
    may_shorten: ClassVar = True

    max_tokens: int
    output_format: Format | None = None  # the older place of output_config.format

    def encode_prompts(self, frontend: Frontend) -> Iterator[Prompt]:
        yield frontend.encode_chat(self.chat(), most=frontend.max_model_len)

    def sampling_params(self) -> SamplingParams:
        return self._params()

    def _constraints(self) -> Iterator[dict[str, Any]]:
        yield from super()._constraints()
        wanted = self.output_config.format or self.output_format
        if wanted:
            yield {"json": wanted.schema_}
