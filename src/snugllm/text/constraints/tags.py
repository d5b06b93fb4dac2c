"""These rules are for a whole answer whose reasoning and calls stand between tags."""

from collections.abc import Callable

from snugllm.text.constraints.calls import CallWriter
from snugllm.text.constraints.elements import ElementCallWriter, ElementText
from snugllm.text.constraints.markers import Markers
from snugllm.text.constraints.prose import Ending, ProseWriter
from snugllm.text.constraints.rules import Rules
from snugllm.text.constraints.scalars import Scalars
from snugllm.text.dialects.elements import ElementSyntax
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
        if isinstance(syntax, ElementSyntax):
            return self._with_elements(form, syntax, output)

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

    def _with_elements(self, form: TagForm, syntax: ElementSyntax, output: str | None) -> str:
        """Write an answer whose calls are elements. A blank line comes before them, even if no content does."""
        rules = self._rules
        text = ElementText(rules, self._markers, syntax)
        writer = ElementCallWriter(rules, self._markers, self._scalars, syntax, form.inner_markers)
        opener = syntax.opening(syntax.section)
        calls = writer.after_opener(form.tools)
        only_calls = text.then(r"/\n{0,3}/", opener) + f" {calls}"
        if form.tools.required:
            answer = rules.rule(only_calls)
        elif output:
            answer = rules.rule(f"{output} | {only_calls}")
        else:
            prose = text.free()
            answer = rules.rule(f"{prose} | {text.then(prose, opener)} {calls}")

        def reasoning(then: str) -> str:
            thoughts = text.free(without=[form.thoughts.closer])
            closed = f"{self._markers.then(thoughts, form.thoughts.closer)} {then}"
            return rules.rule(f"{closed} | {text.then(thoughts, opener)} {calls}")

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
