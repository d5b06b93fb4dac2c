"""Rules for free text in which a call may begin, and in which an opener may also be only mentioned or quoted.

Whatever the parser would take for a call must be held to its schema. So an opener is left free only where the parser
is sure to read it as text: before what no call begins with, or in plain Markdown's code spans and fences. After
any Markdown that is less plain, quotes are not followed.
"""

from collections.abc import Sequence
from typing import NamedTuple

from snugllm.spec.syntaxes import ToolSyntax, words
from snugllm.text.constraints.markers import ANY_TEXT, SPACE, Markers
from snugllm.text.constraints.rules import Rules, either
from snugllm.text.tools import Tool, to_json

_PLAIN = r"(?:[^`~\n]|~[^`~\n])"
_IN_SPAN = r"[^`\n]*"
_IN_FENCE = "(?:`{0,2}[^`])*`{0,2}"
_SPANS = rf"{_PLAIN}*(?:`[^`\n]+`{_PLAIN}+)*"
_LINE = rf"{_SPANS}(?:`[^`\n]+`)?"
_FENCE_START = rf"{_PLAIN}*```[0-9A-Za-z_+#-]*\n"
_FENCE_END = r"\n {0,3}```"
_LINES = rf"(?:{_LINE}\n|{_FENCE_START}{_IN_FENCE}{_FENCE_END}\n)*"
_NAME_TEXT = 1024  # characters

# From outside any quote to each place.
_WAYS_TO = {
    "unknown": "(?s:.*)",
    "outside": f"{_LINES}{_LINE}",
    "span": f"{_LINES}{_SPANS}`{_IN_SPAN}",
    "fence": f"{_LINES}{_FENCE_START}{_IN_FENCE}",
}


class _Quote(NamedTuple):
    inside: str
    end: str
    after: str  # the character that shows that the run of backticks has ended


_QUOTES = {"span": _Quote(_IN_SPAN, "`", "[^`]"), "fence": _Quote(_IN_FENCE, _FENCE_END, r"\n")}


class Ending(NamedTuple):
    marker: str
    then: str  # an expression


class ProseWriter:
    """The text is cut into lexemes at each marker, and there is a rule for each place in which a marker may stand."""

    def __init__(
        self, rules: Rules, markers: Markers, syntax: ToolSyntax, tools: Sequence[Tool], all_markers: tuple[str, ...]
    ) -> None:
        self._rules = rules
        self._markers = markers
        self._syntax = syntax
        self._all_markers = all_markers
        self._mention = rules.terminal(_mention(syntax, tools))

    def write(self, calls: str, ending: Ending | None = None, *, not_first: Sequence[str] = ()) -> str:
        """Write text that ends in an opener and the `calls`, or else in the `ending` or with the answer.

        It begins with no marker's token but an opener's or the ending's, and with none of `not_first`.
        """
        rules = self._rules
        markers = self._markers
        syntax = self._syntax
        stops = (*syntax.openers, *([ending.marker] if ending else []))
        text = markers.without(stops)
        idle_tokens = markers.tokens(marker for marker in self._all_markers if marker not in stops)
        going_on = {place: rules.reserve() for place in _WAYS_TO}
        mentioned = {place: rules.reserve() for place in _WAYS_TO if place not in _QUOTES}

        def ways_on(place: str, condition: str, before_idle: str = ANY_TEXT) -> str:
            ways = []
            for target, regex in _ways_from(place).items():
                lexeme = f"{rules.terminal(f'/{regex}/')} & {condition}"
                if idle_tokens:
                    before = rules.terminal(f"{lexeme} & {before_idle}")
                    ways.append(f"{before} {rules.either(idle_tokens)} {going_on[target]}")
                for opener in syntax.openers if target in _QUOTES else (syntax.openers[0], *syntax.other_openers):
                    after = going_on[target] if target in _QUOTES else mentioned[target]
                    after = f"({calls} | {after})" if target == "unknown" else after
                    ways.append(f"{markers.then(lexeme, opener)} {after}")
            last = f"/{_way_out(place)}/ & {condition}"
            ways.append(f"{markers.then(last, ending.marker)} {ending.then}" if ending else rules.terminal(last))
            return " | ".join(ways)

        for place, name in going_on.items():
            rules.define(name, ways_on(place, text))
        for place, name in mentioned.items():
            rules.define(name, ways_on(place, f"{text} & {self._mention}"))
        unwanted = (f"~({SPACE} {spelling} {ANY_TEXT})" for spelling in markers.spellings(not_first))
        return rules.rule(ways_on("outside", " & ".join([text, *unwanted]), before_idle=f"~{SPACE}"))


def _ways_from(place: str) -> dict[str, str]:
    """Return a regular expression for the text that leads to each place that can be reached."""
    if place == "unknown":
        return {place: _WAYS_TO[place]}
    if place == "outside":
        return _WAYS_TO
    inside, end, after = _QUOTES[place]
    ways = {target: f"{inside}{end}{after}{regex}" for target, regex in _WAYS_TO.items()}
    return ways | {place: f"{inside}|{ways[place]}"}


def _way_out(place: str) -> str:
    """A quote that is never closed quotes nothing, so the text must not end in one."""
    if place not in _QUOTES:
        return _WAYS_TO["unknown"]
    inside, end, after = _QUOTES[place]
    return f"{inside}{end}(?:{after}(?s:.*))?"


def _mention(syntax: ToolSyntax, tools: Sequence[Tool]) -> str:
    """Return an expression for the texts after an opener that begin no call, not even one with a slip."""
    something = f"{ANY_TEXT} & ~{SPACE}"
    if syntax.is_json:
        return rf"{something} & ~({SPACE} /[\[{{]/ {ANY_TEXT})"
    if syntax.argument and words(syntax.call.head)[1:]:
        return f"{something} & ~({SPACE} {to_json(words(syntax.call.head)[1])} {ANY_TEXT})"
    # Here a tool's name comes next, which may be any word. JSON needs no marker between itself and the name.
    start = r"/[ .,;:!?)`'\x22]/" if syntax.argument else "/ ?[.,;!?)`]| [A-Za-z]+[ ,.][ A-Za-z]/"
    # Many names would make each lexeme costly, so then only their beginnings are kept out.
    beginnings = (sorted({tool.name[:length] for tool in tools}) for length in (256, 8, 4, 3, 2, 1))
    names = either(map(to_json, next((each for each in beginnings if len("".join(each)) <= _NAME_TEXT), [""])))
    return f"{something} & {start} {ANY_TEXT} & ~({SPACE} {names} {ANY_TEXT})"
