"""These rules are for tool calls between tags."""

from collections.abc import Sequence

from snugllm.text.constraints.arguments import ArgumentWriter
from snugllm.text.constraints.bare_values import BareText
from snugllm.text.constraints.json_values import CALL_STYLE, MARKED_STYLE, JsonRules
from snugllm.text.constraints.markers import Markers
from snugllm.text.constraints.rules import Rules
from snugllm.text.constraints.scalars import Scalars
from snugllm.text.constraints.strings import MarkedStrings, QuotedStrings
from snugllm.text.dialects.markup import ToolSyntax
from snugllm.text.tools import FunctionTool, to_json


class CallWriter:
    """This writes the rules for the calls of one turn, in one syntax."""

    def __init__(
        self, rules: Rules, markers: Markers, scalars: Scalars, syntax: ToolSyntax, all_markers: tuple[str, ...]
    ) -> None:
        """Arguments may hold `all_markers`, which are the syntax's and those of reasoning."""
        self._rules = rules
        self._markers = markers
        self._syntax = syntax
        inner_markers = markers.unfavoured(all_markers)
        if syntax.quote:
            strings = MarkedStrings(rules, markers, scalars, syntax.quote, inner_markers)
            json_rules = JsonRules(rules, scalars, MARKED_STYLE, strings)
        else:
            json_rules = JsonRules(rules, scalars, CALL_STYLE, QuotedStrings(rules, markers, scalars, inner_markers))
        bare = BareText(rules, markers, syntax, all_markers) if syntax.argument else None
        self._arguments = ArgumentWriter(json_rules, bare)

    def after_opener(self, tools: Sequence[FunctionTool], *, several: bool) -> str:
        """Write all of a turn's calls but the marker that opens the first."""
        syntax = self._syntax
        literal = self._markers.literal
        head, middle, tail = syntax.call
        number = ""
        if syntax.numbered:
            digits = self._rules.terminal("/[0-9]{1,6}/")
            number = f'":" {digits}'
        end = "" if syntax.argument else literal(tail)
        named = [
            f"{to_json(name)} {number} {literal(middle)} {arguments} {end}"
            for name, arguments in self._arguments.of_all(tools).items()
        ]
        call = self._rules.rule(" | ".join(named))
        first = literal((syntax.section_head + head).removeprefix(syntax.openers[0]))
        more = f"({literal(syntax.between + head)} {call})*" if several else ""
        return self._rules.rule(f"{first} {call} {more} {literal(syntax.section_tail)}")
