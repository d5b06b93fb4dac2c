"""These rules are for a call's arguments, which fit the tool's schema."""

from collections.abc import Sequence
from typing import Any, Protocol

from snugllm.text.constraints.bare_values import BARE_KEY
from snugllm.text.constraints.branches import Branch
from snugllm.text.constraints.json_values import JsonRules, JsonWriter
from snugllm.text.constraints.keywords import values_of
from snugllm.text.constraints.limits import CannotFollowError
from snugllm.text.constraints.members import Member, Punctuation, write_object
from snugllm.text.constraints.objects import Properties
from snugllm.text.constraints.scalars import Lexeme
from snugllm.text.tools import FunctionTool


class Pairs(Protocol):
    """This writes arguments as pairs of a key and a value, rather than as one object."""

    punctuation: Punctuation

    def spell(self, key: str) -> str:
        """Return a key as the syntax writes it."""

    def pair(self, writer: JsonWriter, key: str, branches: Sequence[Branch]) -> Member | None:
        """Write an argument from its key to its closer, or return None if no value fits."""


class ArgumentWriter:
    """This writes arguments as one object, or as `pairs`, whose punctuation ends the call."""

    def __init__(self, json_rules: JsonRules, pairs: Pairs | None = None) -> None:
        self._json = json_rules
        self._rules = json_rules.rules
        self._pairs = pairs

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
            properties = writer.properties(branch, bare_key=BARE_KEY if self._pairs else None, closed=closed)
            if self._pairs:
                forms.append(self._as_pairs(writer, branch, properties))
            else:
                forms.append(writer.object(writer.members(branch, properties, writer.pair)))
        possible = [form for form in forms if form]
        return self._rules.rule(" | ".join(possible)) if possible else None

    def _as_pairs(self, writer: JsonWriter, branch: Branch, properties: Properties) -> str | None:
        pairs = self._pairs
        assert pairs

        def pair(key: str | Lexeme, branches: Sequence[Branch]) -> Member | None:
            return pairs.pair(writer, pairs.spell(key) if isinstance(key, str) else key.named(self._rules), branches)

        members = writer.members(branch, properties, pair)
        return members and write_object(self._rules, members, pairs.punctuation)


def _lists_all(branch: Branch) -> bool:
    """Say whether a tool takes only the arguments that it lists. Others are of no use to it, unless it says so."""
    says_so = values_of(branch.parts, "additionalProperties") or values_of(branch.parts, "propertyNames")
    return bool(values_of(branch.parts, "properties")) and not says_so
