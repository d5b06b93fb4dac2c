"""These rules are for a string that stands bare between two markers, and may itself hold any marker.

As for the parser, the closer ends the string only if the next argument or the end of the call follows it. It never
does in an inner call, which lasts from an opener, a name and the marker of a key to the first marker that ends a call.
"""

from collections.abc import Sequence
from typing import NamedTuple

from snugllm.text import schemas
from snugllm.text.constraints.branches import Branch
from snugllm.text.constraints.json_values import JsonWriter
from snugllm.text.constraints.markers import ANY_TEXT, SPACE, Markers
from snugllm.text.constraints.members import Member, Overruns, Punctuation
from snugllm.text.constraints.rules import NOTHING, Rules, either
from snugllm.text.dialects.markup import ToolSyntax, words
from snugllm.text.tools import to_json

BARE_KEY = r'[^\s<>"\\\x00-\x1f]{1,64}'

_NOT_STRINGS = sorted(schemas.TYPES - {"string"})
_NAME = r"/[^\s\x1c-\x1f<>]+/"


class _Lead(NamedTuple):
    """A lead is text and then a marker, with which a stretch of the string must not begin."""

    text: str
    marker: str


class BareText:
    """This writes a bare string. Its expressions include the closer, and `punctuation` has the white space after that.

    The string is cut into stretches, each of which ends in a closer or in a call's opener.

    A mask cannot take a token back. Where `</function>` is plain text and may not come yet, a model that has written
    `</` would be stuck inside the string. So a closer that stands as the syntax writes it, and that nothing in the
    string has opened, is `doubtful`: a tag may follow it only if that could also be the next argument or the end of
    the call.
    """

    def __init__(self, rules: Rules, markers: Markers, syntax: ToolSyntax, all_markers: tuple[str, ...]) -> None:
        assert syntax.argument
        self._rules = rules
        self._markers = markers
        self._syntax = syntax
        head, middle, tail = syntax.argument
        self.middle = markers.literal(middle)  # between a key and its value
        self.closer = words(tail)[0]
        self.gap, _, self._space = tail.partition(self.closer)  # the white space before the closer, and after it
        self._opener = words(syntax.call.head)[-1]
        self._key_opener = words(head)[0]
        self._inner_markers = markers.unfavoured(all_markers)
        self._text = markers.without([self.closer, self._opener])
        self._followers = self._leads_that_end()
        closing = self._closing()
        self._after_opener = self._rest_after_opener()

        more = f"{self._more(ANY_TEXT)}*"
        overruns = None
        self.doubtful: str | None = None
        if markers.is_favoured(self.closer):
            self.plain = self._up_to_closer(ANY_TEXT)
        elif self._space and not markers.token(self._key_opener):
            self.doubtful = markers.then(f"{self._text} & {self._unopened()}", self.closer)
            self.plain = self._plain_beside_doubtful(more)
            overruns = self._overruns(more)
        else:
            self.plain = rules.rule(f"{self._up_to_closer(ANY_TEXT)} {more}")
        self.punctuation = Punctuation(
            opening=markers.literal(head),
            separator=markers.literal(self._space + head),
            closing=closing,
            empty=markers.literal(syntax.call.tail),
            overruns=overruns,
        )

    def spell(self, key: str) -> str:
        return key

    def pair(self, writer: JsonWriter, key: str, branches: Sequence[Branch]) -> Member | None:
        """Write an argument from its key to its closer. One that may be any string is held to nothing more."""
        texts = writer.listed_strings(branches)
        if texts is None:
            doubtful = f"{self.middle} {self.doubtful}" if self.doubtful else None
            return Member(key=key, value=f"{self.middle} {self.plain}", doubtful_value=doubtful)
        forms = []
        if texts:
            choice = self._rules.choice(texts)
            forms.append(self._markers.then(f"{choice} {to_json(self.gap)}", self.closer))
        not_string = writer.value_of(branches, _NOT_STRINGS)
        if not_string:
            forms.append(f"{not_string} {self._markers.literal(self.gap + self.closer)}")
        if not forms:
            return None
        value = self._rules.rule(" | ".join(forms))
        return Member(key=key, value=f"{self.middle} {value}")

    def _leads_that_end(self) -> list[_Lead]:
        """Return what shows, after a closer, that the string has ended."""
        *earlier, last = self._syntax.closers
        leads = [_Lead(text=SPACE, marker=self._key_opener), _Lead(text=SPACE, marker=last)]
        for closer in earlier:
            if self._markers.token(closer):
                leads.append(_Lead(text=SPACE, marker=closer))
            else:  # XML has `</function>` too, so only the last marker shows that the call ends.
                leads.append(_Lead(text=f"{SPACE} {to_json(closer)} {SPACE}", marker=last))
        return leads

    def _closing(self) -> str:
        """Write all from the last value's closer to the end of the call."""
        text = self._space + self._syntax.call.tail
        *earlier, last = self._syntax.closers
        if earlier and not self._markers.token(earlier[0]):
            return self._markers.then(to_json(text.removesuffix(last)), last)
        return self._markers.literal(text)

    def _unopened(self) -> str:
        """Write the condition on the text before a closer that makes the closer doubtful."""
        start_tag = self.closer.replace("/", "").removesuffix(">")
        return f"{ANY_TEXT} {to_json(self.gap)} & ~({ANY_TEXT} {to_json(start_tag)} {ANY_TEXT})"

    def _line_that_begins(self, text: str) -> str:
        return f"{to_json(self._space + text)} {ANY_TEXT}"

    def _plain_beside_doubtful(self, more: str) -> str:
        """Write a string whose first closer is not doubtful, or has no tag after it."""
        sure = self._up_to_closer(f"~({self._unopened()})")
        no_tag = self._more(f"~({self._line_that_begins('<')})")
        return self._rules.rule(f"{sure} {more} | {self.doubtful} {no_tag} {more}")

    def _overruns(self, more: str) -> Overruns:
        """Write the rest of a string in which a tag follows a doubtful closer."""
        any_tag = self._line_that_begins("<")
        end_tag = self._line_that_begins("</")
        like_closing = self._more(end_tag)
        like_separator = self._more(f"{any_tag} & ~({end_tag})")
        return Overruns(
            like_closing=self._rules.rule(f"{like_closing} {more}"),
            like_separator=self._rules.rule(f"{like_separator} {more}"),
        )

    def _up_to_closer(self, condition: str) -> str:
        """Write text and the first closer outside an inner call. Text that holds no marker meets the `condition`."""
        forms = [self._markers.then(f"{self._text} & {condition}", self.closer)]
        tokens = self._idle_tokens()
        if tokens:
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

    def _rest_after_opener(self) -> str | None:
        """Write all from a call's opener to the next closer outside an inner call, if the string may hold an opener."""
        markers = self._markers
        if markers.is_favoured(self._opener):
            return None
        middle = "".join(f" ({SPACE} {to_json(word)})?" for word in words(self._syntax.call.middle))
        head = _Lead(text=f"{_NAME}{middle} {SPACE}", marker=self._key_opener)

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
        return self._text_and_tokens(self._markers.without([end]), tokens, end=end)

    def _stretch(self, end: str) -> str:
        return self._text_and_tokens(self._text, self._idle_tokens(), end=end)

    def _text_and_tokens(self, text: str, tokens: list[str], *, end: str) -> str:
        """Write any mixture of `text` and `tokens`, and then the marker `end`."""
        return self._rules.rule(f"{self._markers.stretches(text, tokens)} {self._markers.then(text, end)}")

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
