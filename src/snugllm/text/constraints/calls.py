"""These rules are for tool calls whose arguments fit their schemas."""

from collections.abc import Iterable, Sequence
from typing import Any

from snugllm.text import schemas
from snugllm.text.constraints.bare_values import BareText
from snugllm.text.constraints.branches import Branch
from snugllm.text.constraints.json_values import CALL_STYLE, JsonRules, JsonWriter
from snugllm.text.constraints.keywords import values_of
from snugllm.text.constraints.limits import CannotFollowError
from snugllm.text.constraints.markers import Markers
from snugllm.text.constraints.members import Member, Members, write_object
from snugllm.text.constraints.objects import Properties
from snugllm.text.constraints.rules import Rules
from snugllm.text.constraints.scalars import Scalars
from snugllm.text.dialects.markup import ToolSyntax
from snugllm.text.tools import FunctionTool, to_json

_NOT_STRINGS = sorted(schemas.TYPES - {"string"})


class CallWriter:
    """This writes the rules for the calls of one turn, in one syntax."""

    def __init__(
        self, rules: Rules, markers: Markers, scalars: Scalars, syntax: ToolSyntax, all_markers: tuple[str, ...]
    ) -> None:
        """Arguments may hold `all_markers`, which are the syntax's and those of reasoning."""
        self._rules = rules
        self._markers = markers
        self._syntax = syntax
        marker_tokens = markers.tokens(markers.unfavoured(all_markers))
        self._json = JsonRules(rules, scalars, CALL_STYLE, marker_tokens=marker_tokens)
        self._bare = BareText(rules, markers, syntax, all_markers) if syntax.argument else None

    def after_opener(self, tools: Sequence[FunctionTool], *, several: bool) -> str:
        """Write all of a turn's calls but the marker that opens the first."""
        syntax = self._syntax
        literal = self._markers.literal
        head, middle, _ = syntax.call
        number = ""
        if syntax.numbered:
            digits = self._rules.terminal("/[0-9]{1,6}/")
            number = f'":" {digits}'
        # Strict tools go first, so that no others can use up the limits that they need.
        ordered = sorted(tools, key=lambda tool: not tool.strict)
        named = [f"{to_json(tool.name)} {number} {literal(middle)} {self._rest_of_call(tool)}" for tool in ordered]
        call = self._rules.rule(" | ".join(named))
        first = literal((syntax.section_head + head).removeprefix(syntax.openers[0]))
        more = f"({literal(syntax.between + head)} {call})*" if several else ""
        return self._rules.rule(f"{first} {call} {more} {literal(syntax.section_tail)}")

    def _rest_of_call(self, tool: FunctionTool) -> str:
        writer = JsonWriter(self._json, tool.parameters, strict=tool.strict)
        rest = self._arguments(writer, tool.parameters)
        writer.brancher.require_exclusive()
        if rest is None and tool.strict:
            raise CannotFollowError(f"Unsatisfiable schema: no arguments fit that of the tool {tool.name}. Correct it.")
        if rest is None:  # The schema contradicts itself, so each argument is held to what is left of its own.
            properties = {key: each if writer.value([each]) else True for key, each in tool.properties.items()}
            schema = {"properties": properties, "required": tool.required} if properties else {}
            rest = self._arguments(writer, schema)
        assert rest
        return rest

    def _arguments(self, writer: JsonWriter, schema: Any) -> str | None:
        """Write the arguments and the end of the call."""
        branches = [branch for each in writer.brancher.of([schema]) for branch in writer.objects_of(each)]
        forms = []
        for branch in branches:
            closed = len(branches) == 1 and _lists_all(branch)
            properties = writer.properties(branch, bare_keys=self._bare is not None, closed=closed)
            if self._bare:
                forms.append(self._pairs(writer, branch, properties))
            else:
                forms.append(writer.object(branch, properties))
        possible = [form for form in forms if form]
        if not possible:
            return None
        arguments = self._rules.rule(" | ".join(possible))
        if self._bare:  # Its punctuation ends the call.
            return arguments
        return f"{arguments} {self._markers.literal(self._syntax.call.tail)}"

    def _pairs(self, writer: JsonWriter, branch: Branch, properties: Properties) -> str | None:
        assert self._bare
        named = []
        for key, conjunction in properties.named.items():
            member = self._pair(writer, key, conjunction)
            if member:
                named.append(member._replace(required=key in branch.required))
            elif key in branch.required:
                return None
        others = []
        for keys, conjunction in (*properties.matching, *properties.rest):
            member = self._pair(writer, keys.named(self._rules), conjunction)
            if member:
                others.append(member)
        least, most = branch.bounds("Properties")
        members = Members(named=named, others=others, least=least, most=most)
        return write_object(self._rules, members, self._bare.punctuation)

    def _pair(self, writer: JsonWriter, key: str, conjunction: Iterable[Any]) -> Member | None:
        """Write an argument from its key to its closer. One that may be any string is held to nothing more."""
        bare = self._bare
        assert bare
        assert self._syntax.argument
        middle = self._markers.literal(self._syntax.argument.middle)
        branches = writer.brancher.of(conjunction)
        if any("string" in branch.types and branch.constants is None for branch in branches):
            doubtful = f"{middle} {bare.doubtful}" if bare.doubtful else None
            return Member(key=key, value=f"{middle} {bare.plain}", doubtful_value=doubtful)
        forms = []
        texts = [text for branch in branches for text in writer.constants(branch, ["string"])]
        if texts:
            choice = self._rules.choice(texts)
            forms.append(self._markers.then(f"{choice} {to_json(bare.gap)}", bare.closer))
        not_string = writer.value_of(branches, _NOT_STRINGS)
        if not_string:
            forms.append(f"{not_string} {self._markers.literal(bare.gap + bare.closer)}")
        if not forms:
            return None
        value = self._rules.rule(" | ".join(forms))
        return Member(key=key, value=f"{middle} {value}")


def _lists_all(branch: Branch) -> bool:
    """Say whether a tool takes only the arguments that it lists. Others are of no use to it, unless it says so."""
    says_so = values_of(branch.parts, "additionalProperties") or values_of(branch.parts, "propertyNames")
    return bool(values_of(branch.parts, "properties")) and not says_so
