"""Rules for a string that stands bare between two markers, and may itself hold any marker.

As for the parser, the closer ends the string only if the next argument or the end of the call follows it. It never
does in an inner call, which lasts from an opener, a name and the marker of a key to the first marker that ends a call.
"""

from typing import NamedTuple

from snugllm.spec.syntaxes import ToolSyntax, words
from snugllm.text.constraints.markers import ANY_TEXT, SPACE, Markers
from snugllm.text.constraints.members import Punctuation
from snugllm.text.constraints.rules import NOTHING, Rules, either
from snugllm.text.tools import to_json

_NAME = r"/[^\s\x1c-\x1f<>]+/"


class _Lead(NamedTuple):
    """Text that leads up to a marker, with which a stretch of the string must not begin."""

    text: str
    marker: str


class BareText:
    """Its expressions include the closer, and the `punctuation` has the white space after that.

    The string is cut into stretches, each of which ends in a closer or in a call's opener.

    A mask cannot take a token back. Where `</function>` is plain text and may not come yet, a model that has written
    `</` would be stuck inside the string. So a closer on a line of its own, which nothing in the string has opened,
    is `doubtful`: a tag may follow it only if that could also be the next argument or the end of the call.
    """

    def __init__(self, rules: Rules, markers: Markers, syntax: ToolSyntax, all_markers: tuple[str, ...]) -> None:
        assert syntax.argument
        self._rules = rules
        self._markers = markers
        self._syntax = syntax
        head, _, tail = syntax.argument
        self.closer = words(tail)[0]
        self.gap, _, space = tail.partition(self.closer)
        self._opener = words(syntax.call.head)[-1]
        self._inner_markers = markers.unfavoured(all_markers)
        self._text = markers.without([self.closer, self._opener])
        self._followers = [_Lead(SPACE, marker) for marker in (head, syntax.closers[-1])]
        closing = markers.literal(space + syntax.call.tail)
        if len(syntax.closers) > 1 and markers.token(syntax.closers[0]):
            self._followers.append(_Lead(SPACE, syntax.closers[0]))
        elif len(syntax.closers) > 1:  # XML has `</function>` too, so only the last marker shows that the call ends.
            first, last = syntax.closers
            self._followers.append(_Lead(f"{SPACE} {to_json(first)} {SPACE}", last))
            closing = markers.then(to_json(space + syntax.call.tail.removesuffix(last)), last)
        self._after_opener = self._rest_after_opener(head)

        more = f"{self._more(ANY_TEXT)}*"
        overruns = None
        self.doubtful: str | None = None
        if markers.is_favoured(self.closer):
            self.plain = self._up_to_closer(ANY_TEXT)
        elif self.gap and not markers.token(head):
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
            closing=closing,
            empty=markers.literal(syntax.call.tail),
            overruns=overruns and (rules.rule(overruns[0]), rules.rule(overruns[1])),
        )

    def _up_to_closer(self, condition: str) -> str:
        """Write text and the first closer outside an inner call. Text that holds no marker meets the `condition`."""
        forms = [self._markers.then(f"{self._text} & {condition}", self.closer)]
        if tokens := self._idle_tokens():
            forms.append(f"{self._text} {self._rules.either(tokens)} {self._stretch(self.closer)}")
        if self._after_opener:
            forms.append(f"{self._stretch(self._opener)} {self._after_opener}")
        return self._rules.rule(" | ".join(forms))

    def _more(self, condition: str) -> str:
        """Write what shows that a closer was part of the string, up to the next closer."""
        forms = [self._guarded_stretch(self.closer, self._followers, condition)]
        if self._after_opener:
            forms.append(f"{self._guarded_stretch(self._opener, self._followers, condition)} {self._after_opener}")
        return self._rules.rule(" | ".join(forms))

    def _rest_after_opener(self, key_opener: str) -> str | None:
        """Write all from a call's opener to the next closer outside an inner call, if the string may hold an opener."""
        markers = self._markers
        if markers.is_favoured(self._opener):
            return None
        middle = "".join(f" ({SPACE} {to_json(word)})?" for word in words(self._syntax.call.middle))
        head = _Lead(f"{_NAME}{middle} {SPACE}", key_opener)

        def up_to(marker: str) -> str:
            mention = self._guarded_stretch(marker, [head], ANY_TEXT)
            if markers.is_favoured(self.closer):
                return mention
            inner_call = f"{markers.then(head.text, head.marker)} {self._rest_of_inner_call()}"
            return f"({mention} | {inner_call} {self._stretch(marker)})"

        return self._rules.rule(f"{up_to(self._opener)}* {up_to(self.closer)}")

    def _rest_of_inner_call(self) -> str:
        end = self._syntax.closers[0]
        tokens = self._markers.tokens(marker for marker in self._inner_markers if marker != end)
        return self._text_and_tokens(self._markers.without([end]), tokens, end)

    def _stretch(self, end: str) -> str:
        return self._text_and_tokens(self._text, self._idle_tokens(), end)

    def _text_and_tokens(self, text: str, tokens: list[str], end: str) -> str:
        before = f"({text} {self._rules.either(tokens)})* " if tokens else ""
        return self._rules.rule(before + self._markers.then(text, end))

    def _guarded_stretch(self, end: str, unwanted: list[_Lead], condition: str) -> str:
        """Write a stretch that begins in none of the `unwanted` ways, and whose first lexeme meets the `condition`."""
        rules = self._rules
        markers = self._markers
        spelt = [f"{lead.text} {to_json(lead.marker)}" for lead in unwanted if not markers.token(lead.marker)]
        condition = f"~(({either(spelt or [NOTHING])}) {ANY_TEXT}) & {condition}"
        forms = [markers.then(self._text, end, condition)]
        tokens_after: dict[str, list[str]] = {}
        for token in self._idle_tokens():
            leads = [f"~({lead.text})" for lead in unwanted if markers.token(lead.marker) == token]
            tokens_after.setdefault(" & ".join([self._text, condition, *leads]), []).append(token)
        for text, tokens in tokens_after.items():
            forms.append(f"{rules.terminal(text)} {rules.either(tokens)} {self._stretch(end)}")
        return rules.rule(" | ".join(forms))

    def _idle_tokens(self) -> list[str]:
        """Return the tokens of the markers that end no stretch."""
        return self._markers.tokens(each for each in self._inner_markers if each not in (self.closer, self._opener))
