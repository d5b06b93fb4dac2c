"""Rules for a string that stands bare between two markers, and may itself hold any marker.

As for the parser, the closer ends the string only if the next argument or the end of the call follows it.
"""

from snugllm.spec.syntaxes import ToolSyntax, words
from snugllm.text.constraints.markers import ANY_TEXT, SPACE, Markers
from snugllm.text.constraints.members import Punctuation
from snugllm.text.constraints.rules import NOTHING, Rules, either
from snugllm.text.tools import to_json


class BareText:
    """Its expressions include the closer, and the `punctuation` has the white space after that.

    A mask cannot take a token back. Where `</function>` is plain text and may not come yet, a model that has written
    `</` would be stuck inside the string. So a closer on a line of its own, which nothing in the string has opened,
    is `doubtful`: a tag may follow it only if that could also be the next argument or the end of the call.
    """

    def __init__(self, rules: Rules, markers: Markers, syntax: ToolSyntax, all_markers: tuple[str, ...]) -> None:
        assert syntax.argument
        self._rules = rules
        self._markers = markers
        head, _, tail = syntax.argument
        self.closer = words(tail)[0]
        self.gap, _, space = tail.partition(self.closer)
        self._followers = (head, *words(syntax.call.tail))
        self._inner_markers = [marker for marker in all_markers if marker != self.closer]
        self._text = markers.without([self.closer])

        more = f"{self._more(ANY_TEXT)}*"
        overruns = None
        self.doubtful: str | None = None
        if self.gap and not markers.token(head):
            unopened = f"{ANY_TEXT} {to_json(self.gap)} & ~({ANY_TEXT} {to_json(head.rstrip('='))} {ANY_TEXT})"
            self.doubtful = markers.then(f"{self._text} & {unopened}", self.closer)
            tag = f"{to_json(space + '<')} {ANY_TEXT}"
            closing_tag = f"{to_json(space + '</')} {ANY_TEXT}"
            self.plain = rules.rule(
                f"{self._up_to_closer(f'~({unopened})')} {more} | {self.doubtful} {self._more(f'~({tag})')} {more}"
            )
            overruns = f"{self._more(closing_tag)} {more}", f"{self._more(f'{tag} & ~({closing_tag})')} {more}"
        else:
            self.plain = rules.rule(f"{self._up_to_closer(ANY_TEXT)} {more}")
        self.punctuation = Punctuation(
            opening=markers.literal(head),
            separator=markers.literal(space + head),
            closing=markers.literal(space + syntax.call.tail),
            empty=markers.literal(syntax.call.tail),
            overruns=overruns and (rules.rule(overruns[0]), rules.rule(overruns[1])),
        )

    def _up_to_closer(self, condition: str) -> str:
        """Write text and the first closer. The text meets the `condition`, unless it holds a marker's token."""
        forms = [self._markers.then(f"{self._text} & {condition}", self.closer)]
        if tokens := self._markers.tokens(self._inner_markers):
            last = self._markers.then(self._text, self.closer)
            forms.append(f"({self._text} {self._rules.either(tokens)})+ {last}")
        return self._rules.rule(" | ".join(forms))

    def _more(self, condition: str) -> str:
        """Write what shows that a closer was part of the string, up to the next closer."""
        rules = self._rules
        markers = self._markers
        condition = f"~({SPACE} {either(markers.spellings(self._followers) or [NOTHING])} {ANY_TEXT}) & {condition}"
        forms = [markers.then(self._text, self.closer, condition)]
        rest = self._up_to_closer(ANY_TEXT)
        if tokens := markers.tokens(self._inner_markers):
            forms.append(f"{rules.terminal(f'{self._text} & ~{SPACE} & {condition}')} {rules.either(tokens)} {rest}")
        if tokens := markers.tokens(marker for marker in self._inner_markers if marker not in self._followers):
            forms.append(f"{rules.terminal(f'{SPACE} & {condition}')} {rules.either(tokens)} {rest}")
        return rules.rule(" | ".join(forms))
