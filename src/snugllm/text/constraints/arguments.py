"""These rules are for a call's arguments, which fit the tool's schema."""

from collections.abc import Iterable, Sequence
from typing import Any

from snugllm.text import schemas
from snugllm.text.constraints.bare_values import BARE_KEY, BareText
from snugllm.text.constraints.branches import Branch
from snugllm.text.constraints.json_values import JsonRules, JsonWriter
from snugllm.text.constraints.keywords import values_of
from snugllm.text.constraints.limits import CannotFollowError
from snugllm.text.constraints.markers import Markers
from snugllm.text.constraints.members import Member, Members, write_object
from snugllm.text.constraints.objects import Properties
from snugllm.text.tools import FunctionTool, to_json

_NOT_STRINGS = sorted(schemas.TYPES - {"string"})


class ArgumentWriter:
    """This writes arguments as one object, or as pairs if it has `bare` text. The pairs' punctuation ends the call."""

    def __init__(self, json_rules: JsonRules, markers: Markers, bare: BareText | None = None) -> None:
        self._json = json_rules
        self._rules = json_rules.rules
        self._markers = markers
        self._bare = bare

    def of_all(self, tools: Sequence[FunctionTool]) -> dict[str, str]:
        """Return each tool's rule by its name. Strict tools go first, so that no others use up the limits they need."""
        ordered = sorted(tools, key=lambda tool: not tool.strict)
        return {tool.name: self._of_tool(tool) for tool in ordered}

    def _of_tool(self, tool: FunctionTool) -> str:
        writer = JsonWriter(self._json, tool.parameters, strict=tool.strict)
        rule = self._arguments(writer, tool.parameters)
        writer.brancher.require_exclusive()
        if rule is None and tool.strict:
            raise CannotFollowError(f"Unsatisfiable schema: no arguments fit that of the tool {tool.name}. Correct it.")
        if rule is None:  # The schema contradicts itself, so each argument is held to what is left of its own.
            properties = {key: each if writer.value([each]) else True for key, each in tool.properties.items()}
            schema = {"properties": properties, "required": tool.required} if properties else {}
            rule = self._arguments(writer, schema)
        assert rule
        return rule

    def _arguments(self, writer: JsonWriter, schema: Any) -> str | None:
        branches = [branch for each in writer.brancher.of([schema]) for branch in writer.objects_of(each)]
        forms = []
        for branch in branches:
            closed = len(branches) == 1 and _lists_all(branch)
            properties = writer.properties(branch, bare_key=BARE_KEY if self._bare else None, closed=closed)
            if self._bare:
                forms.append(self._pairs(writer, branch, properties))
            else:
                forms.append(writer.object(branch, properties))
        possible = [form for form in forms if form]
        return self._rules.rule(" | ".join(possible)) if possible else None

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
        branches = writer.brancher.of(conjunction)
        if any("string" in branch.types and branch.constants is None for branch in branches):
            doubtful = f"{bare.middle} {bare.doubtful}" if bare.doubtful else None
            return Member(key=key, value=f"{bare.middle} {bare.plain}", doubtful_value=doubtful)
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
        return Member(key=key, value=f"{bare.middle} {value}")


def _lists_all(branch: Branch) -> bool:
    """Say whether a tool takes only the arguments that it lists. Others are of no use to it, unless it says so."""
    says_so = values_of(branch.parts, "additionalProperties") or values_of(branch.parts, "propertyNames")
    return bool(values_of(branch.parts, "properties")) and not says_so
