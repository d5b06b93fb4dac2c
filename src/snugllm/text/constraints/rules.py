"""This module collects the rules of a grammar, in llguidance's dialect of Lark."""

import itertools
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from snugllm.text.constraints import limits

NOTHING = "/[a&&b]/"
"""No text matches this terminal."""

# Forcing would look ahead through all the text that a grammar leaves no choice in, and `a{999999999}` has much. It
# would also take text that spells a control token for that token. `ignore_once` makes %json share the other lexemes.
_OPTIONS = '%llguidance {"no_forcing": true, "ignore_once": true}'

# Fuel bounds the time of compiling and of each mask, and the number of states bounds a matcher's memory.
_PARSER_LIMITS = LLParserLimits(
    max_items_in_row=20_000,
    initial_lexer_fuel=1_000_000,
    step_lexer_fuel=1_000_000,
    step_max_items=100_000,
    max_lexer_states=250_000,
    precompute_large_lexemes=False,
    verbose_errors=False,
)
_quote = json.JSONEncoder(ensure_ascii=False).encode
_LONGEST_LIST = 256
_DEEPEST_LIST = 6
_STRING_OR_RULE = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"|\b(r\d+)')


def compile_grammar(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """Compile a grammar while other threads run. A fault leaves the matcher in its error state."""
    return LLMatcher(tokenizer, grammar, log_level=0, limits=_PARSER_LIMITS)


def explain(matcher: LLMatcher) -> str:
    """Return a matcher's error on one line, without llguidance's excerpts of the grammar."""
    lines = (line.strip() for line in matcher.get_error().splitlines() if " | " not in line[:8])
    text = " ".join(line for line in lines if line.strip("^"))
    text = re.sub(r"^at \d+\(\d+\): | ?<non-verbose/>", "", text)
    if re.match("lexer error|fuel exhausted|initial lexer", text):
        return f"it is too complex for llguidance ({text}). Use simpler patterns, or fewer choices."
    if len(text) > 400:
        return f"{text[:200]} ... {text[-200:]}"
    return text


def either(expressions: Iterable[str]) -> str:
    """Return an expression for any one of these."""
    distinct = list(dict.fromkeys(expressions))
    return distinct[0] if len(distinct) == 1 else f"({' | '.join(distinct)})"


class Rules:
    """This gives names to expressions. Equal expressions get one name.

    A terminal is one lexeme, which is a regular expression. The lexer takes the longest, and never goes back.
    """

    def __init__(self, budget: limits.Budget) -> None:
        self.budget = budget
        self._numbers = itertools.count()
        self._rule_names: dict[str, str] = {}  # by expression
        self._terminal_names: dict[str, str] = {}
        self._lines: list[str] = []
        self._bodies: dict[str, str] = {}  # of rules

    def rule(self, expression: str) -> str:
        """Name an expression in which all regular expressions are named terminals."""
        if expression not in self._rule_names:
            name = self.reserve()
            self._rule_names[expression] = name
            self.define(name, expression)
        return self._rule_names[expression]

    def terminal(self, expression: str) -> str:
        """Name an expression that is one lexeme."""
        if expression not in self._terminal_names:
            name = f"T{next(self._numbers)}"
            self._terminal_names[expression] = name
            self._add(f"{name}: {expression}")
        return self._terminal_names[expression]

    def either(self, expressions: Iterable[str]) -> str:
        """Name a choice between names."""
        distinct = list(dict.fromkeys(expressions))
        return distinct[0] if len(distinct) == 1 else self.rule(" | ".join(distinct))

    def literal(self, text: str) -> str:
        self.budget.spend(limits.LITERAL_TEXT, len(text))
        return _quote(text).replace("\x7f", r"\u007f")

    def choice(self, texts: Iterable[str]) -> str:
        """Return an expression for a terminal that matches any of these texts."""
        return self._choice(list(dict.fromkeys(texts)), depth=0)

    def _choice(self, texts: list[str], depth: int) -> str:
        """Group a long list by its beginnings, since llguidance would go through all of it for each byte it tries."""
        if len(texts) <= _LONGEST_LIST or depth == _DEEPEST_LIST:
            return either(self.literal(text) for text in texts)
        start = len(os.path.commonprefix(texts))  # noqa: RUF071  (These are no paths.)
        groups = defaultdict(list)
        for text in texts:
            groups[text[start : start + 1]].append(text[start + 1 :])
        rests = (f"{self.literal(first)} {self._choice(rest, depth + 1)}" for first, rest in groups.items())
        return f"({self.literal(texts[0][:start])} ({' | '.join(rests)}))"

    def reserve(self) -> str:
        """Return a name for a rule that may refer to itself."""
        return f"r{next(self._numbers)}"

    def define(self, name: str, expression: str, *, parametric: bool = False) -> None:
        self.budget.spend(limits.RULES)
        self._bodies[name] = expression
        parameter = "::_" if parametric else ""
        self._add(f"{name}{parameter}: {expression}")

    def grammar(self, start: str) -> str:
        self._require_shallow(start)
        return "\n".join([_OPTIONS, f"start: {start}", *self._lines])

    def _add(self, line: str) -> None:
        self.budget.spend(limits.GRAMMAR_TEXT, len(line))
        self._lines.append(line)

    def _require_shallow(self, start: str) -> None:
        """Follow the rules as llguidance will. It does so by recursion, and a full stack kills the process."""
        seen = {""}
        path = [iter(_STRING_OR_RULE.findall(start))]
        while path:
            name = next(path[-1], None)
            if name is None:
                path.pop()
            elif name not in seen:
                seen.add(name)
                path.append(iter(_STRING_OR_RULE.findall(self._bodies[name])))
                limits.RULE_CHAIN.require(len(path))
