"""These rules are for a whole answer of Kimi-K3's, whose reasoning, content and calls are elements of XTML."""

from snugllm.text.constraints.elements import ElementCallWriter, ElementText
from snugllm.text.constraints.markers import Markers
from snugllm.text.constraints.rules import Rules
from snugllm.text.constraints.scalars import Scalars
from snugllm.text.dialects.form import XtmlForm
from snugllm.text.dialects.xtml import MESSAGE, RESPONSE, THINK, XTML
from snugllm.text.tools import ToolUse


class XtmlWriter:
    """Its methods return expressions."""

    def __init__(self, rules: Rules, markers: Markers, scalars: Scalars) -> None:
        self._rules = rules
        self._markers = markers
        self._scalars = scalars
        self._text = ElementText(rules, markers, XTML)

    def write(self, form: XtmlForm, output: str | None) -> str:
        """Write the answer. `output` is an expression for its content, if that has a format."""
        text = self._text
        answer = f"{self._rules.rule(self._response(form.tools, output))} ({text.literal(XTML.closing(MESSAGE))})?"
        if form.opened == RESPONSE:
            return answer
        thoughts = text.then(text.free(), XTML.closing(THINK))
        if form.opened != THINK:
            thoughts = f"({text.literal(XTML.opening(THINK))} {thoughts})?"
        return f"{thoughts} {text.literal(XTML.opening(RESPONSE))} {answer}"

    def _response(self, tools: ToolUse, output: str | None) -> str:
        """Write the content, its closer and any calls."""
        text = self._text
        closer = text.literal(XTML.closing(RESPONSE))
        content = f"{self._rules.rule(output)} {closer}" if output else text.then(text.free(), XTML.closing(RESPONSE))
        if not tools.allowed:
            return content
        writer = ElementCallWriter(self._rules, self._markers, self._scalars, XTML, inner_markers=())
        calls = f"{text.literal(XTML.opening(XTML.section))} {writer.after_opener(tools)}"
        if tools.required:
            return f"{closer} {calls}"
        if output:
            return f"{content} | {closer} {calls}"
        return f"{content} ({calls})?"
