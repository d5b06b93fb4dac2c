"""These lexemes are for strings and numbers with patterns, formats, lengths or ranges. Most are llguidance's."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLTokenizer

from snugllm.text.constraints import limits
from snugllm.text.constraints.branches import Branch
from snugllm.text.constraints.exponents import scientific
from snugllm.text.constraints.formats import FORMAT_EXPRESSIONS
from snugllm.text.constraints.keywords import values_of
from snugllm.text.constraints.limits import CannotFollowError
from snugllm.text.constraints.patterns import ANY_CHARACTER, CHARACTER, PatternReader, require_cheap
from snugllm.text.constraints.rules import Rules, compile_grammar, explain
from snugllm.text.tools import to_json

_LONGEST = 2**24  # characters, which no answer reaches
_WIDEST = 10**18  # llguidance's ranges end soon after this.

_LOWER_BOUNDS = ("minimum", "exclusiveMinimum")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum")
_CONDITIONS = {
    "string": {"minLength", "maxLength", "pattern"},
    "number": {*_LOWER_BOUNDS, *_UPPER_BOUNDS, "multipleOf"},
}

_LLGUIDANCE_FORMATS = ("date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
# To JSON Schema, any format that a reader does not know is an annotation.
_FORMATS: dict[str, dict[str, Any]] = {
    **{name: {"format": name} for name in _LLGUIDANCE_FORMATS},
    **{f"uuid{version}": {"format": "uuid", "pattern": f"^.{{14}}{version}.{{4}}[89abAB]"} for version in range(1, 9)},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
}


class Lexeme(NamedTuple):
    """A lexeme stands for the texts that match either a JSON schema or a terminal's expression."""

    schema: str | None = None
    terminal: str | None = None

    def named(self, rules: Rules) -> str:
        names = []
        if self.schema:
            names.append(rules.rule(f"%json {self.schema}"))
        if self.terminal:
            names.append(rules.terminal(self.terminal))
        return rules.either(names)


class Scalars:
    """This makes the lexemes of one grammar. Its methods return None where no value fits.

    A lexeme that may fail is tried alone, so that the fault is known to be its own.
    """

    def __init__(self, budget: limits.Budget) -> None:
        self._budget = budget
        self._matchers: dict[Lexeme, LLMatcher] = {}
        self._untried: set[Lexeme] = set()
        self._counted_patterns: set[str] = set()
        self._terminals: dict[tuple[str, bool], str] = {}

    def string(self, branch: Branch) -> Lexeme | None:
        least, most = _lengths(branch)
        if most is not None and most < least:
            return None
        schema: dict[str, Any] = {"type": "string", "minLength": least}
        if most is not None:
            schema["maxLength"] = most
        patterns = _distinct(branch, "pattern")
        formats = [_FORMATS[name] for name in _distinct(branch, "format") if name in _FORMATS]
        if not patterns and not formats:
            return self._without_trial(_json_lexeme(schema))
        with self._budget.trial():
            conditions = [{"pattern": self._counted(pattern)} for pattern in patterns]
            whole = _json_lexeme(schema | {"allOf": [*conditions, *formats]})
            if patterns and self._matcher(whole).is_error():
                # The format is left out. Zod writes a pattern beside each, and means that where the two differ.
                return self.tried(quoted(self.string_terminal(branch)))
            return self.tried(whole)

    def unescaped_string(self, branch: Branch) -> Lexeme | None:
        """Return a terminal for the inside of a string that has no escapes."""
        least, most = _lengths(branch)
        if most is not None and most < least:
            return None
        lexeme = Lexeme(terminal=self.string_terminal(branch, escaped=False))
        has_only_lengths = not _distinct(branch, "pattern") and not _distinct(branch, "format")
        return self._without_trial(lexeme) if has_only_lengths else self.tried(lexeme)

    def string_terminal(self, branch: Branch, *, escaped: bool = True) -> str:
        """Return an expression for what stands between a string's quotes. A format counts only without a pattern."""
        patterns = _distinct(branch, "pattern")
        formats = [] if patterns else [name for name in _distinct(branch, "format") if name in _FORMATS]
        least, most = _lengths(branch)
        upper = "" if most is None else most
        character = CHARACTER if escaped else ANY_CHARACTER
        conditions = [f"/{character}{{{least},{upper}}}/"]
        conditions += [f"({self.pattern_terminal(each, escaped=escaped)})" for each in patterns]
        conditions += [f"/{FORMAT_EXPRESSIONS[name]}/" for name in formats]
        return " & ".join(conditions)

    def pattern_terminal(self, pattern: str, *, escaped: bool = True) -> str:
        if (pattern, escaped) not in self._terminals:
            with self._budget.trial():
                reader = PatternReader(self._counted(pattern), self._class_holds, escaped=escaped)
                self._terminals[pattern, escaped] = reader.terminal()
        return self._terminals[pattern, escaped]

    def number(self, branch: Branch) -> Lexeme | None:
        lower = _tightest(branch, _LOWER_BOUNDS, choose=max)
        upper = _tightest(branch, _UPPER_BOUNDS, choose=min)
        steps = [{"multipleOf": step} for step in _distinct(branch, "multipleOf")]
        lowest = max(lower.values(), default=-_WIDEST)
        highest = min(upper.values(), default=_WIDEST)
        exponents = [] if branch.is_whole else list(scientific(lower=lower, upper=upper))

        # Past llguidance's ranges, up to a bound such as the largest double, only whole numbers are written out.
        outer: list[str] = []
        if lowest < -_WIDEST <= highest:
            is_exclusive = lower.get("exclusiveMinimum") == lowest
            outer += [f"-{each}" for each in _wide_integers(int(-lowest) - int(is_exclusive))]
            lower = {"minimum": -_WIDEST}
        if lowest <= _WIDEST < highest:
            is_exclusive = upper.get("exclusiveMaximum") == highest
            outer += _wide_integers(int(highest) - int(is_exclusive))
            upper = {"maximum": _WIDEST}

        kind = "integer" if branch.is_whole else "number"
        lexeme = _json_lexeme({"type": kind, **lower, **upper, "allOf": steps})
        if (outer or exponents) and not steps:
            lexeme = lexeme._replace(terminal=f"/{'|'.join([*outer, *exponents])}/")
        is_short = all(len(repr(bound)) < 12 and "e" not in repr(bound) for bound in (lower | upper).values())
        is_ordinary = is_short and not steps and lowest + 2 < highest
        return self._without_trial(lexeme) if is_ordinary else self.tried(lexeme)

    def tried(self, lexeme: Lexeme) -> Lexeme | None:
        """Return the lexeme once it has compiled, or None if no text matches it."""
        matcher = self._matcher(lexeme)
        if not matcher.is_error():
            return lexeme
        if "Unsatisfiable" in matcher.get_error() or "NoExtension" in matcher.get_error():
            return None
        raise CannotFollowError(explain(matcher))

    def accepts(self, lexeme: Lexeme, text: str) -> bool:
        with self._budget.trial():
            limits.TRIED_TEXT.require(len(text))
            tokens = [*text.encode(), _bytes().eos_token]
            return self._matcher(lexeme).validate_tokens(tokens) == len(tokens)

    def _without_trial(self, lexeme: Lexeme) -> Lexeme:
        if lexeme not in self._untried:
            self._budget.spend(limits.RANGES)
            self._untried.add(lexeme)
        return lexeme

    def _class_holds(self, members: str, character: str) -> bool:
        return self.accepts(Lexeme(terminal=f"/{members}/"), character)

    def _counted(self, pattern: str) -> str:
        if pattern not in self._counted_patterns:
            require_cheap(pattern, self._budget)
            self._counted_patterns.add(pattern)
        return pattern

    def _matcher(self, lexeme: Lexeme) -> LLMatcher:
        if lexeme not in self._matchers:
            with self._budget.trial():
                rules = Rules(limits.Budget())
                self._matchers[lexeme] = compile_grammar(_bytes(), rules.grammar(lexeme.named(rules)))
                self._matchers[lexeme].compute_bitmask()
        return self._matchers[lexeme]


def quoted(inside: str) -> Lexeme:
    return Lexeme(terminal=rf'"\"" ({inside}) "\""')


def has_conditions(branch: Branch, kind: str) -> bool:
    """Say whether any keyword but `type`, `enum` and `const` binds a value of this type."""
    if kind == "string" and any(name in _FORMATS for name in values_of(branch.parts, "format")):
        return True
    return kind in _CONDITIONS and any(not _CONDITIONS[kind].isdisjoint(part) for part in branch.parts)


@cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte", slices=[])


def _json_lexeme(schema: dict[str, Any]) -> Lexeme:
    return Lexeme(schema=to_json(schema | {"x-guidance": {"whitespace_flexible": False}}))


def _distinct(branch: Branch, keyword: str) -> list[Any]:
    values = list(dict.fromkeys(values_of(branch.parts, keyword)))
    limits.CONDITIONS.require(len(values))
    return values


def _tightest(branch: Branch, keywords: tuple[str, ...], *, choose: Callable[[list[Any]], Any]) -> dict[str, Any]:
    """Return one bound for each of the keywords that the branch has."""
    bounds = {}
    for keyword in keywords:
        values = values_of(branch.parts, keyword)
        if values:
            bounds[keyword] = choose(values)
    return bounds


def _lengths(branch: Branch) -> tuple[int, int | None]:
    least, most = branch.bounds("Length")
    if most is not None and most >= _LONGEST:
        most = None
    return min(least, _LONGEST), most


def _wide_integers(most: int) -> Iterator[str]:
    """Yield regular expressions for the integers from `_WIDEST` to `most`, which is exact to its first 20 digits."""
    digits = str(most)
    shortest = len(str(_WIDEST))
    if len(digits) > shortest:
        yield f"[1-9][0-9]{{{shortest - 1},{len(digits) - 2}}}"
    for place, digit in enumerate(digits[:20]):
        lowest = 0 if place else 1
        if int(digit) > lowest:
            yield f"{digits[:place]}[{lowest}-{int(digit) - 1}][0-9]{{{len(digits) - place - 1}}}"
    yield digits
