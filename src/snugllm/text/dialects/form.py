"""An answer's form tells the parser and the grammar what may follow one prompt."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias

from snugllm.text.dialects.markup import THINK, THINK_END, ToolSyntax
from snugllm.text.tools import FunctionTool, ToolUse

ReasoningState: TypeAlias = Literal["open", "possible", "closed"]
"""A prompt has opened the reasoning, leaves that to the model, or has closed it."""


@dataclass(frozen=True)
class AnswerForm:
    """A form says what may follow a prompt. The default one is plain text."""

    reasoning: ReasoningState | None = None  # None for a model that does not reason
    syntax: ToolSyntax | None = None
    tools: ToolUse = ToolUse()  # noqa: RUF009  (It is frozen.)
    earlier_calls: int = 0  # in the conversation

    @property
    def markers(self) -> tuple[str, ...]:
        markers: list[str] = []
        if self.reasoning:
            markers += [THINK, THINK_END]
        if self.syntax:
            markers += self.syntax.markers
        return tuple(markers)

    @cached_property
    def tools_by_name(self) -> dict[str, FunctionTool]:
        return {tool.name: tool for tool in self.tools.offered}

    @cached_property
    def forces_calls(self) -> bool:
        """Say whether the tools ask for a grammar, which holds every call to the syntax."""
        return self.tools.required or any(tool.strict for tool in self.tools.allowed)
