"""`[ ... ]`, `[[ ... ]]` and `test` are decided. Each answer is None if it cannot be known."""

import os.path
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from itertools import groupby

from tree_sitter import Node

from snugllm.compat.launches.shell.arithmetic import OPERATORS, whole_number
from snugllm.compat.launches.shell.expansion import Expander
from snugllm.compat.launches.shell.state import State
from snugllm.compat.launches.shell.syntax import adjacent
from snugllm.compat.launches.words import resolved

_EXPRESSIONS = ("binary_expression", "unary_expression", "parenthesized_expression")
_COMPARISONS = {"-eq": "==", "-ne": "!=", "-lt": "<", "-le": "<=", "-gt": ">", "-ge": ">="}
_FILE_TESTS: dict[str, Callable[[str], bool]] = {
    "-e": os.path.exists,
    "-d": os.path.isdir,
    "-f": os.path.isfile,
    "-r": os.path.exists,
}


def negated(answer: bool | None) -> bool | None:
    return None if answer is None else not answer


def any_holds(answers: Iterable[bool | None]) -> bool | None:
    seen = set(answers)
    return True if True in seen else None if None in seen else False


def matches(text: str, pattern: str) -> bool | None:
    known = resolved(text)
    known_pattern = resolved(pattern)
    return None if known is None or known_pattern is None else fnmatchcase(known, known_pattern)


def decide_brackets(node: Node, expander: Expander, state: State) -> bool | None:
    """The words are taken in a row, since the tree does not give `-a` and `-o` their precedence."""
    if node.has_error:
        return None
    leaves = []
    waiting = node.children[-2:0:-1]
    while waiting:
        inner = waiting.pop()
        if inner.type in _EXPRESSIONS:
            waiting += inner.children[::-1]
        else:
            leaves.append(inner)
    if any(leaf.type == "(" for leaf in leaves):
        return None
    has_patterns = node.children[0].type == "[["
    words: list[str] = []
    for group in adjacent(leaves):
        is_pattern = has_patterns and bool(words) and words[-1] in ("=", "==", "!=")
        words.append(expander.pattern(group) if is_pattern else expander.text(group))
    return decide(words, state, has_patterns=has_patterns)


def decide(words: list[str], state: State, *, has_patterns: bool = False) -> bool | None:
    def all_hold(terms: list[list[str]]) -> bool | None:
        return negated(any_holds(negated(_term(term, state, has_patterns)) for term in terms))

    return any_holds(all_hold(_split(part, ("&&", "-a"))) for part in _split(words, ("||", "-o")))


def _split(words: list[str], separators: tuple[str, ...]) -> list[list[str]]:
    return [list(part) for is_separator, part in groupby(words, separators.__contains__) if not is_separator]


def _term(words: list[str], state: State, has_patterns: bool) -> bool | None:
    if len(words) in (2, 3, 4) and words[0] == "!":
        return negated(_term(words[1:], state, has_patterns))
    known = [resolved(word) for word in words]
    match known:
        case [str(text)] | ["-n", str(text)]:
            return bool(text)
        case ["-z", str(text)]:
            return not text
        case ["-v", str(name)]:
            return name in state.variables
        case [str(test), str(text)] if test in _FILE_TESTS:
            path = state.path(text)
            return None if path is None else bool(text) and _FILE_TESTS[test](str(path))
        case [str(left), "=" | "==" | "!=" as sign, str(right)]:
            is_equal = fnmatchcase(left, right) if has_patterns else left == right
            return is_equal != (sign == "!=")
        case [left, str(sign), right] if sign in _COMPARISONS:
            first = whole_number(left)
            second = whole_number(right)
            return None if first is None or second is None else bool(OPERATORS[_COMPARISONS[sign]](first, second))
    return None
