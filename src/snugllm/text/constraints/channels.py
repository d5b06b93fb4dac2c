"""These rules are for a whole answer that is a series of Harmony's messages."""

from collections.abc import Sequence

from snugllm.text.constraints.arguments import ArgumentWriter
from snugllm.text.constraints.json_values import CHANNEL_STYLE, JsonRules
from snugllm.text.constraints.limits import CannotFollowError
from snugllm.text.constraints.markers import Markers
from snugllm.text.constraints.rules import Rules
from snugllm.text.constraints.scalars import Scalars
from snugllm.text.constraints.strings import QuotedStrings
from snugllm.text.dialects import harmony
from snugllm.text.dialects.form import ChannelForm
from snugllm.text.dialects.harmony import ANALYSIS, CHANNEL, COMMENTARY, CONSTRAIN, END, FINAL, MESSAGE, START
from snugllm.text.tools import FunctionTool, to_json


class ChannelWriter:
    """Its methods return expressions. A call ends the turn, so an answer has one at most."""

    def __init__(self, rules: Rules, markers: Markers, scalars: Scalars) -> None:
        self._rules = rules
        self._markers = markers
        self._scalars = scalars
        self._text = markers.without([END, START, CHANNEL])
        types = ("", " json", f"{CONSTRAIN}json", f" {CONSTRAIN}json")
        self._to_json = rules.rule(" | ".join(markers.literal(each + MESSAGE) for each in types))

    def write(self, form: ChannelForm, output: str | None) -> str:
        """Write the answer. `output` is an expression for its content, if that has a format."""
        tools = form.tools
        content = output or self._text
        if form.in_final:
            if tools.required:
                raise CannotFollowError(
                    "this model cannot make a call in a message that it continues. End with a user's."
                )
            return content
        endings = []
        if not tools.required:
            endings.append(f"{self._markers.literal(CHANNEL + FINAL)} {self._to_json} {content}")
        if tools.allowed:
            endings.append(self._call(tools.allowed))
        ending = self._rules.rule(" | ".join(endings))
        if tools.required or output:  # A model that is denied what it meant to write might reason again without end.
            return f"{self._message(ANALYSIS)}? {ending}"
        return f"({self._message(ANALYSIS)} | {self._message(COMMENTARY)})* {ending}"

    def _message(self, channel: str) -> str:
        """Write a message of free text, and the start of the next."""
        markers = self._markers
        header = markers.literal(CHANNEL + channel + MESSAGE)
        return self._rules.rule(f"{header} {markers.then(self._text, END)} {markers.literal(START + harmony.ROLE)}")

    def _call(self, tools: Sequence[FunctionTool]) -> str:
        """Write a call, whose recipient may come before its channel or after it."""
        rules = self._rules
        markers = self._markers
        strings = QuotedStrings(rules, markers, self._scalars, markers.unfavoured(harmony.MARKERS))
        json_rules = JsonRules(rules, self._scalars, CHANNEL_STYLE, strings)
        arguments = ArgumentWriter(json_rules).of_all(tools)
        channel = rules.rule(" | ".join(markers.literal(CHANNEL + each) for each in (COMMENTARY, ANALYSIS)))
        recipient = to_json(f" {harmony.RECIPIENT}{harmony.NAMESPACE}")

        def named(after_name: str) -> str:
            calls = (f"{to_json(name)} {after_name} {self._to_json} {rule}" for name, rule in arguments.items())
            return rules.rule(" | ".join(calls))

        return rules.rule(f"{recipient} {named(channel)} | {channel} {recipient} {named('')}")
