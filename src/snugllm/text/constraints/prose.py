"""These rules are for free text in which a call may begin, and in which an opener may also be mentioned or quoted.

Whatever the parser would take for a call must be held to its schema. So an opener is left free only where the parser
is sure to read it as text: before what no call begins with, or in plain Markdown's code spans and fences. After
any Markdown that is less plain, quotes are not followed: an example must fit its schema, and the parser tells it
from a call.
"""

from collections.abc import Sequence
from typing import NamedTuple

from snugllm.text.constraints.markers import ANY_TEXT, SPACE, Markers
from snugllm.text.constraints.rules import Rules, either
from snugllm.text.dialects.markup import ToolSyntax
from snugllm.text.tools import FunctionTool, to_json

_PLAIN = r"(?:[^`~\n]|~[^`~\n])"
_IN_SPAN = r"[^`\n]*"
_SPANS = rf"{_PLAIN}*(?:`[^`\n]+`{_PLAIN}+)*"
_LINE = rf"{_SPANS}(?:`[^`\n]+`)?"
_LANGUAGE = r"[0-9A-Za-z_+#-]*\n"
_ANYTHING = "(?s:.*)"
_UNFOLLOWED = f"{_ANYTHING}(?:``|~~~){_ANYTHING}"
_QUOTE_END = rf"/[\s>]*[`~]{_ANYTHING}/"
_NAME_TEXT = 1024  # characters


class _Quote(NamedTuple):
    """These regular expressions match the parts of a code span or a fence."""

    start: str  # from the start of a line
    inside: str
    end: str
    after: str  # the character that shows that the run has ended


def _fence(run: str, *, before: str) -> _Quote:
    shorter_run = f"{run[0]}{{0,{len(run) - 1}}}"
    return _Quote(
        start=before + run + _LANGUAGE,
        inside=f"(?:{shorter_run}[^{run[0]}])*{shorter_run}",
        end=rf"\n {{0,3}}{run}",
        after=r"\n",
    )


_TILDES = "~~~"  # Unlike backticks, they open a fence only at the start of a line.
_FENCES = {
    "```": _fence("```", before=f"{_PLAIN}*"),
    "````": _fence("````", before=f"{_PLAIN}*"),
    _TILDES: _fence(_TILDES, before=" {0,3}"),
}
_QUOTES = {"span": _Quote(start=f"{_SPANS}`", inside=_IN_SPAN, end="`", after="[^`]"), **_FENCES}
# Any text leads to the place "unknown". In the place "unfollowed", a quote that is less plain may be open.
_PLACES = ("unknown", "unfollowed", "outside", *_QUOTES)


class Ending(NamedTuple):
    """An ending is a marker that ends the text, and what follows it."""

    marker: str
    then: str  # an expression


class ProseWriter:
    """This cuts text into lexemes at each marker, and writes a rule for each place in which a marker may stand."""

    def __init__(
        self,
        rules: Rules,
        markers: Markers,
        syntax: ToolSyntax,
        tools: Sequence[FunctionTool],
        all_markers: tuple[str, ...],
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
        stops = list(syntax.openers)
        if ending:
            stops.append(ending.marker)
        text = markers.without(stops)
        idle_tokens = markers.tokens(marker for marker in self._all_markers if marker not in stops)
        places = [place for place in _PLACES if place != "unfollowed" or not ending]
        going_on = {place: rules.reserve() for place in places}
        mentioned = {place: rules.reserve() for place in places if place not in _QUOTES}
        # A call in the answer may turn out to be an example, so the model may go on to close its quote.
        after_example = None if ending else rules.reserve()

        def ways_on(place: str, condition: str, before_idle: str = ANY_TEXT) -> str:
            """Write all that may follow a place. Its first lexeme meets the `condition`."""
            ways = []
            for target, way in _ways_from(rules, place).items():
                if target not in places:
                    continue
                lexeme = f"{rules.terminal(way)} & {condition}"
                if idle_tokens:
                    before = rules.terminal(f"{lexeme} & {before_idle}")
                    ways.append(f"{before} {rules.either(idle_tokens)} {going_on[target]}")
                if target in _QUOTES:
                    openers = syntax.openers
                    after = going_on[target]
                else:
                    openers = (syntax.openers[0], *syntax.other_openers)
                    after = mentioned[target]
                if target == "unknown":
                    after = f"({calls} | {after})"
                elif target == "unfollowed":
                    after = f"({calls} {after_example} | {after})"
                ways += [f"{markers.then(lexeme, opener)} {after}" for opener in openers]
            last = f"/{_way_out(place)}/ & {condition}"
            if ending:
                ways.append(f"{markers.then(last, ending.marker)} {ending.then}")
            else:
                ways.append(rules.terminal(last))
            return " | ".join(ways)

        for place, name in going_on.items():
            rules.define(name, ways_on(place, text))
        for place, name in mentioned.items():
            rules.define(name, ways_on(place, f"{text} & {self._mention}"))
        if after_example:
            rules.define(after_example, ways_on("unfollowed", f"{text} & {_QUOTE_END}"))
        unwanted = (f"~({SPACE} {spelling} {ANY_TEXT})" for spelling in markers.spellings(not_first))
        return rules.rule(ways_on("start", " & ".join([text, *unwanted]), before_idle=f"~{SPACE}"))


def _ways_from(rules: Rules, place: str) -> dict[str, str]:
    """Return an expression for the text that leads to each place that can be reached."""
    if place == "unfollowed":
        return {"unknown": ANY_TEXT, "unfollowed": ANY_TEXT}
    if place == "unknown":
        return {"unknown": ANY_TEXT, "unfollowed": _named(rules, _UNFOLLOWED)}
    if place in ("start", "outside"):
        return _ways_from_outside(rules, at_line_start=place == "start")
    _, inside, end, after = _QUOTES[place]
    leaving = _named(rules, inside + end + after)
    onward = _ways_from_outside(rules, at_line_start=place != "span")
    ways = {target: f"{leaving} {way}" for target, way in onward.items()}
    return ways | {place: f"{_named(rules, inside)} | {ways[place]}"}


def _ways_from_outside(rules: Rules, *, at_line_start: bool) -> dict[str, str]:
    line = _named(rules, _LINE)
    into = {place: _named(rules, quote.start + quote.inside) for place, quote in _QUOTES.items()}
    fences = {run: f"{into[run]} {_named(rules, fence.end)}" for run, fence in _FENCES.items()}
    lines = rules.terminal(rf'({either([line, *fences.values()])} "\n")*')
    if not at_line_start:
        first = either([line, *(fence for run, fence in fences.items() if run != _TILDES)])
        lines = rules.terminal(rf'{first} "\n" {lines}')
    ways = {"unknown": ANY_TEXT, "unfollowed": _named(rules, _UNFOLLOWED)}
    for place, way in {"outside": line, **into}.items():
        before = lines if at_line_start or place == _TILDES else f"{lines}?"
        ways[place] = rules.terminal(f"{before} {way}")
    return ways


def _named(rules: Rules, regex: str) -> str:
    """Name a regular expression, since llguidance would read it anew wherever it is written out."""
    return rules.terminal(f"/{regex}/")


def _way_out(place: str) -> str:
    """Return a regular expression for the last of the text. It must close an open quote, or that quotes nothing."""
    if place not in _QUOTES:
        return _ANYTHING
    _, inside, end, after = _QUOTES[place]
    return f"{inside}{end}(?:{after}{_ANYTHING})?"


def _mention(syntax: ToolSyntax, tools: Sequence[FunctionTool]) -> str:
    """Return an expression for the texts after an opener that begin no call, not even one with a slip."""
    something = f"{ANY_TEXT} & ~{SPACE}"
    if syntax.is_json:
        return rf"{something} & ~({SPACE} /[\[{{]/ {ANY_TEXT})"
    if syntax.argument and syntax.before_name:
        return f"{something} & ~({SPACE} {to_json(syntax.before_name[0])} {ANY_TEXT})"
    # Here a tool's name comes next, which may be any word. JSON needs no marker between itself and the name.
    start = r"/[ .,;:!?)`'\x22]/" if syntax.argument else "/ ?[.,;!?)`]| [A-Za-z]+[ ,.][ A-Za-z]/"
    names = either(to_json(beginning) for beginning in _beginnings_of_names(tools))
    return f"{something} & {start} {ANY_TEXT} & ~({SPACE} {names} {ANY_TEXT})"


def _beginnings_of_names(tools: Sequence[FunctionTool]) -> list[str]:
    """Return the tools' names. Many would make each lexeme costly, so then they are cut short."""
    for length in (256, 8, 4, 3, 2, 1):
        beginnings = sorted({tool.name[:length] for tool in tools})
        if len("".join(beginnings)) <= _NAME_TEXT:
            return beginnings
    return [""]
