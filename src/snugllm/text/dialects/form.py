"""An answer's form tells the parser and the grammar what may follow one prompt."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from snugllm.text.dialects import harmony
from snugllm.text.dialects.markup import THINK_TAGS, CallSyntax, ReasoningSyntax
from snugllm.text.dialects.xtml import XTML
from snugllm.text.tools import ToolUse

ReasoningState: TypeAlias = Literal["open", "possible", "closed"]
"""A prompt has opened the reasoning, leaves that to the model, or has closed it."""


@dataclass(frozen=True)
class TagForm:
    """In such an answer, reasoning and calls stand between tags. The default form is plain text."""

    reasoning: ReasoningState | None = None  # None for a model that does not reason
    syntax: CallSyntax | None = None
    tools: ToolUse = ToolUse()  # noqa: RUF009  (It is frozen.)
    earlier_calls: int = 0  # in the conversation
    thoughts: ReasoningSyntax = THINK_TAGS
    in_tool_loop: bool = False  # The prompt ends with a tool's result.

    @property
    def markers(self) -> tuple[str, ...]:
        return self.inner_markers + (self.syntax.markers if self.syntax else ())

    @property
    def inner_markers(self) -> tuple[str, ...]:
        """Return the markers that are text within content that has a format."""
        return self.thoughts.markers if self.reasoning else ()


@dataclass(frozen=True)
class ChannelForm:
    """Such an answer is a series of Harmony's messages."""

    tools: ToolUse = ToolUse()  # noqa: RUF009  (It is frozen.)
    reads_calls: bool = False  # Otherwise a call's arguments are text.
    reads_reasoning: bool = True  # Otherwise it is content.
    in_final: bool = False  # The prompt has begun the final message, so the answer has no header before it.
    in_tool_loop: bool = False  # The prompt ends with a tool's result.

    @property
    def markers(self) -> tuple[str, ...]:
        return harmony.MARKERS

    @property
    def inner_markers(self) -> tuple[str, ...]:
        return harmony.MARKERS


@dataclass(frozen=True)
class XtmlForm:
    """Such an answer is a series of Kimi-K3's elements."""

    opened: str | None  # the element that the prompt has left open, which is that of the reasoning or the content
    tools: ToolUse = ToolUse()  # noqa: RUF009  (It is frozen.)
    reads_calls: bool = False  # Otherwise calls are text.
    reads_reasoning: bool = True  # Otherwise it is content.
    in_tool_loop: bool = False  # The prompt ends with a tool's result.

    @property
    def markers(self) -> tuple[str, ...]:
        return XTML.markers

    @property
    def inner_markers(self) -> tuple[str, ...]:
        return ()


AnswerForm: TypeAlias = TagForm | ChannelForm | XtmlForm
