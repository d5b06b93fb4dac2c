"""These rules are for tool calls in a syntax of elements.

Free text never holds the start of a tag. Where that is a token, the model may still spell it in plain tokens.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby, takewhile

from snugllm.text import schemas
from snugllm.text.constraints.arguments import ArgumentWriter
from snugllm.text.constraints.branches import Branch
from snugllm.text.constraints.json_values import CALL_STYLE, JsonRules, JsonWriter
from snugllm.text.constraints.limits import CannotFollowError
from snugllm.text.constraints.markers import Markers
from snugllm.text.constraints.members import Member, Punctuation
from snugllm.text.constraints.rules import Rules
from snugllm.text.constraints.scalars import Scalars
from snugllm.text.constraints.strings import QuotedStrings
from snugllm.text.dialects.elements import ElementSyntax
from snugllm.text.tools import ToolUse, to_json


class ElementText:
    """This writes expressions for a syntax's tags, and for the free text before them."""

    def __init__(self, rules: Rules, markers: Markers, syntax: ElementSyntax) -> None:
        self._rules = rules
        self._markers = markers
        self._syntax = syntax

    def literal(self, text: str) -> str:
        """Write a text of the syntax's own, in which each marker is its token if it has one."""
        written = []
        for token, group in groupby(self._syntax.parts(text), key=self._markers.token):
            parts = list(group)
            written += [token] * len(parts) if token else [to_json("".join(parts))]
        return " ".join(written)

    def free(self, without: Sequence[str] = ()) -> str:
        """Name a terminal for text that holds no tag, and none of the markers `without`."""
        starts = (self._syntax.start, self._syntax.end)
        spelt = [start for start in starts if self._before_token(start) == start]
        return self._markers.without([*spelt, *without])

    def then(self, text: str, tags: str) -> str:
        """Write the terminal `text` and then tags. All that comes before their first token is one lexeme."""
        lead = self._before_token(tags)
        lexeme = self._rules.terminal(f"({text}) {to_json(lead)}") if lead else self._rules.terminal(text)
        return f"{lexeme} {self.literal(tags.removeprefix(lead))}"

    def with_tokens(self, text: str, markers: Sequence[str]) -> str:
        return self._markers.stretches(text, self._markers.tokens(markers))

    def _before_token(self, text: str) -> str:
        return "".join(takewhile(lambda part: not self._markers.token(part), self._syntax.parts(text)))


class TypedPairs:
    """This writes each argument as an element whose tag gives the value's type."""

    def __init__(self, rules: Rules, text: ElementText, syntax: ElementSyntax, inner_markers: Sequence[str]) -> None:
        """A string may hold the tokens of `inner_markers`."""
        self._rules = rules
        self._text = text
        self._syntax = syntax
        self._closer = syntax.closing(syntax.argument)
        free = text.free()
        self._any_string = rules.rule(f"{text.with_tokens(free, inner_markers)} {text.then(free, self._closer)}")
        before_key = text.literal(f'{syntax.gap}{syntax.start}{syntax.argument} {syntax.key_attribute}="')
        closing = syntax.gap + syntax.closing(syntax.call)
        self.punctuation = Punctuation(
            opening=before_key,
            separator=before_key,
            closing=text.literal(closing),
            empty=rules.rule(f"{text.literal(closing)} | {text.literal(syntax.gap + closing)}"),
        )

    def spell(self, key: str) -> str:
        spelt = self._syntax.escape(key)
        if '"' in spelt:
            raise CannotFollowError(f"this model cannot write the quote in the key {key!r:.80}. Rename the argument.")
        return spelt

    def pair(self, writer: JsonWriter, key: str, branches: Sequence[Branch]) -> Member | None:
        syntax = self._syntax
        kinds_of = defaultdict(list)
        for kind in sorted(schemas.TYPES):
            kinds_of[syntax.type_label(kind)].append(kind)
        forms = []
        for label, kinds in kinds_of.items():
            value = self._string(writer, branches) if kinds == ["string"] else self._json(writer, branches, kinds)
            if value:
                after_key = self._text.literal(f'" {syntax.type_attribute}="{label}"{syntax.finish}')
                forms.append(f"{after_key} {value}")
        return Member(key=key, value=self._rules.rule(" | ".join(forms))) if forms else None

    def _string(self, writer: JsonWriter, branches: Sequence[Branch]) -> str | None:
        """Write a string and its closer. One that is not from a list is held to nothing more."""
        texts = writer.listed_strings(branches)
        if texts is None:
            return self._any_string
        return self._text.then(self._rules.choice(texts), self._closer) if texts else None

    def _json(self, writer: JsonWriter, branches: Sequence[Branch], kinds: Sequence[str]) -> str | None:
        value = writer.value_of(branches, kinds)
        return f"{value} {self._text.literal(self._closer)}" if value else None


class ElementCallWriter:
    """This writes the rules for the calls of one turn."""

    def __init__(
        self, rules: Rules, markers: Markers, scalars: Scalars, syntax: ElementSyntax, inner_markers: Sequence[str]
    ) -> None:
        """Arguments may hold `inner_markers`."""
        self._rules = rules
        self._syntax = syntax
        self._text = ElementText(rules, markers, syntax)
        inner_markers = markers.unfavoured(inner_markers)
        json_rules = JsonRules(rules, scalars, CALL_STYLE, QuotedStrings(rules, markers, scalars, inner_markers))
        self._arguments = ArgumentWriter(json_rules, TypedPairs(rules, self._text, syntax, inner_markers))

    def after_opener(self, tools: ToolUse) -> str:
        """Write all of a turn's calls but the tag that opens their section."""
        rules = self._rules
        syntax = self._syntax
        literal = self._text.literal
        after_name = literal(f'"{syntax.finish}')
        if syntax.index_attribute:
            before_index = literal(f'" {syntax.index_attribute}="')
            after_name = f"{before_index} {rules.terminal('/[0-9]{1,6}/')} {after_name}"
        named = [
            f"{to_json(syntax.escape(name))} {after_name} {arguments}"
            for name, arguments in self._arguments.of_all(tools.allowed).items()
        ]
        before_name = literal(f'{syntax.gap}{syntax.start}{syntax.call} {syntax.name_attribute}="')
        call = rules.rule(f"{before_name} {rules.rule(' | '.join(named))}")
        calls = f"{call}+" if tools.most_calls is None else call
        return rules.rule(f"{calls} {literal(syntax.gap + syntax.closing(syntax.section))}")
