"""These rules are for a whole answer whose reasoning and calls stand between tags."""

from collections.abc import Callable

from snugllm.text.constraints.calls import CallWriter
from snugllm.text.constraints.markers import Markers
from snugllm.text.constraints.prose import Ending, ProseWriter
from snugllm.text.constraints.rules import Rules
from snugllm.text.constraints.scalars import Scalars
from snugllm.text.dialects.form import TagForm


class TagWriter:
    """Its methods return expressions."""

    def __init__(self, rules: Rules, markers: Markers, scalars: Scalars) -> None:
        self._rules = rules
        self._markers = markers
        self._scalars = scalars

    def write(self, form: TagForm, output: str | None) -> str:
        """Write the answer. `output` is an expression for its content, if that has a format."""
        markers = self._markers
        syntax = form.syntax
        tools = form.tools
        if not syntax or not tools.allowed:
            answer = self._rules.rule(output) if output else markers.without([])
            thoughts = markers.then(markers.without([form.thoughts.closer]), form.thoughts.closer)
            return self._after_reasoning(form, answer, reasoning=lambda then: f"{thoughts} {then}")

        writer = CallWriter(self._rules, markers, self._scalars, syntax, form.markers)
        calls = writer.after_opener(tools.allowed, several=tools.most_calls is None)
        prose = ProseWriter(self._rules, markers, syntax, tools.offered, form.markers)
        only_calls = f"{markers.literal(syntax.openers[0])} {calls}"
        if tools.required:
            answer = self._rules.rule(only_calls)
        elif output:
            answer = self._rules.rule(f"{output} | {only_calls}")
        else:
            not_first = [form.thoughts.opener] if form.reasoning == "possible" else []
            answer = prose.write(calls, not_first=not_first)

        def reasoning(then: str) -> str:
            """Write thoughts, which a call may end as well as their closer."""
            return prose.write(calls, Ending(marker=form.thoughts.closer, then=then))

        return self._after_reasoning(form, answer, reasoning=reasoning)

    def _after_reasoning(self, form: TagForm, answer: str, reasoning: Callable[[str], str]) -> str:
        """Put any reasoning before the answer. `reasoning` writes thoughts, their closer and then its argument."""
        if form.reasoning not in ("open", "possible"):
            return answer
        line_breaks = self._rules.terminal(r"/\n{1,3}/")  # MiniMax writes three before a call.
        reasoned = reasoning(self._rules.rule(f"{line_breaks}? {answer}"))
        opening = rf'"\n"? {self._markers.literal(form.thoughts.opener)}'
        if form.reasoning == "possible":
            return f"{opening} {reasoned} | {answer}"
        if self._markers.token(form.thoughts.opener):  # The model may repeat the opener that ends its prompt.
            return f"({opening})? {reasoned}"
        return reasoned
