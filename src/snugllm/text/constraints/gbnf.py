"""These rules are for a grammar that a request gives in GBNF, the EBNF of llama.cpp and vLLM."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from llguidance.gbnf_to_lark import (
    AlternativeNode,
    ASTNode,
    GbnfToLarkError,
    GrammarParser,
    LiteralNode,
    Position,
    RegexNode,
    RepetitionNode,
    RuleRefNode,
)

from snugllm.text.constraints import limits
from snugllm.text.constraints.limits import CannotFollowError
from snugllm.text.constraints.rules import Rules

_ROOT = "root"
_ESCAPE = re.compile(r"\\(U[0-9a-f]{8}|.)")
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}
_NUMBERED = ("\\x", "\\u", "\\U")
_SURROGATES = range(0xD800, 0xE000)


class _GbnfPart(NamedTuple):
    name: str
    is_terminal: bool  # It leads to no recursion, so it can be one lexeme.
    depth: int = 1
    size: int = 1  # with all the terminals that it names written out
    repetitions: int = 0  # and empty alternatives, likewise. A run of them costs its length squared.


class _GbnfParser(GrammarParser):
    """llguidance's own drops the leading zeros of an escape, after which nobody can tell where that ends."""

    def _parse_char(self, pos: Position) -> tuple[str, Position]:
        escape = pos.peek(2)
        if escape == "\\":
            raise GbnfToLarkError(pos, "Incomplete escape sequence")
        text, after = super()._parse_char(pos)
        if escape not in _NUMBERED:
            return text, after
        code = int(pos.text[pos.pos + 2 : after.pos], 16)
        if code > sys.maxunicode or code in _SURROGATES:
            raise GbnfToLarkError(pos, "No character has this number")
        return f"\\U{code:08x}", after


class GbnfWriter:
    """A writer is good for one grammar."""

    def __init__(self, rules: Rules, text: str) -> None:
        limits.GBNF_TEXT.require(len(text))
        with _explaining_faults():
            self._definitions = _GbnfParser().parse(text)
        self._rules = rules
        self._parts: dict[str, _GbnfPart] = {}

    def write(self) -> str:
        """Return an expression for the grammar's root."""
        with _explaining_faults():
            return self._named(_ROOT).name

    def _named(self, name: str) -> _GbnfPart:
        if name not in self._definitions:
            raise CannotFollowError(f"the grammar has no rule {name:.80}. Define it.")
        if name not in self._parts:
            rule = self._rules.reserve()
            self._parts[name] = _GbnfPart(rule, is_terminal=False)  # Its own body finds this, if it is recursive.
            body = self._part(self._definitions[name].alternatives.simplify())
            self._rules.define(rule, body.name)
            self._parts[name] = body
        return self._parts[name]

    def _part(self, node: ASTNode) -> _GbnfPart:
        if isinstance(node, RuleRefNode):
            return self._named(node.name)
        if isinstance(node, LiteralNode):
            return self._joined(self._rules.literal(_unescaped(node.value)), [], repeats=not node.value)
        if isinstance(node, RegexNode):  # It is a class, or a full stop.
            characters = node.rx.replace("\n", r"\n").replace("&", r"\&").replace("~", r"\~")
            return self._joined(f"/(?s:{characters})/", [])
        parts = [self._part(child) for child in node.children()]
        if isinstance(node, RepetitionNode):
            return self._repeated(parts[0], least=node.min_times, most=node.max_times)
        separator = " | " if isinstance(node, AlternativeNode) else " "
        return self._joined(separator.join(part.name for part in parts) or '""', parts, repeats=not parts)

    def _repeated(self, part: _GbnfPart, *, least: int, most: int | None) -> _GbnfPart:
        limits.GBNF_COUNT.require(max(least, most or 0))
        if most == 0:
            return self._joined('""', [], repeats=True)
        return self._joined(f"{part.name}{{{least},{'' if most is None else most}}}", [part], repeats=True)

    def _joined(self, expression: str, parts: list[_GbnfPart], *, repeats: bool = False) -> _GbnfPart:
        depth = 1 + max((part.depth for part in parts), default=0)
        limits.CHAIN.require(depth)
        if not all(part.is_terminal for part in parts):
            return _GbnfPart(self._rules.rule(expression), is_terminal=False, depth=depth)
        size = 1 + sum(part.size for part in parts)
        limits.GBNF_PARTS.require(size)
        repetitions = repeats + sum(part.repetitions for part in parts)
        limits.REPETITIONS.require(repetitions)
        name = self._rules.terminal(expression)
        return _GbnfPart(name, is_terminal=True, depth=depth, size=size, repetitions=repetitions)


@contextmanager
def _explaining_faults() -> Iterator[None]:
    try:
        yield
    except GbnfToLarkError as error:
        raise CannotFollowError(f'the grammar is not GBNF, as in root ::= "a" | "b". {error}') from error
    except RecursionError as error:
        raise CannotFollowError(f"the grammar is too deep. It may have {limits.CHAIN.most} levels.") from error


def _unescaped(literal: str) -> str:
    def character(escape: re.Match[str]) -> str:
        code = escape[1]
        return chr(int(code[1:], 16)) if code.startswith("U") else _CONTROLS.get(code, code)

    return _ESCAPE.sub(character, literal)
