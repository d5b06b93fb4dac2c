"""A dialect is the way in which one model writes its reasoning and its tool calls."""

from dataclasses import dataclass
from typing import Self

from snugllm.spec.options import Options
from snugllm.text.dialects.form import ReasoningState
from snugllm.text.dialects.markup import THINK, THINK_END, ReasoningSyntax, ToolSyntax
from snugllm.text.dialects.syntaxes import reasoning_syntax, tool_syntax


@dataclass(frozen=True)
class Dialect:
    """A dialect has a syntax for each thing that the model writes besides content, or None if it writes no such."""

    calls: ToolSyntax | None
    reasoning: ReasoningSyntax | None

    @classmethod
    def choose(cls, options: Options, *, template: str, own_template: str) -> Self:
        """Return the dialect that the options name, or else the one that the chat templates show.

        The model's own template counts too, since one that the operator gives may say less about the model.
        """
        parser = options.tool_call_parser
        return cls(
            calls=tool_syntax(parser, template=template) or tool_syntax(parser, template=own_template),
            reasoning=reasoning_syntax(options.reasoning_parser, template=template + own_template),
        )

    def reasoning_after(self, prompt: str) -> ReasoningState | None:
        """Return the state in which a rendered chat leaves the reasoning, or None if the model does not reason."""
        if self.reasoning is None:
            return None
        ending = prompt.rstrip()
        if ending.endswith(THINK_END):
            return "closed"
        if ending.endswith(THINK) or self.reasoning == "untagged":
            return "open"
        return "possible"
