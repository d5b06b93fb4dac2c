"""This module reads tool calls in any of the syntaxes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from snugllm.text.dialects.markup import ToolSyntax, words
from snugllm.text.parsing.bare_values import BareReader, Doubts
from snugllm.text.parsing.heads import Head, HeadReader
from snugllm.text.parsing.keys import KeyReader
from snugllm.text.parsing.marked import value_reader
from snugllm.text.parsing.pairs import PairReader
from snugllm.text.parsing.scanner import Lookahead, Reading, Scanner, Sink, ignore
from snugllm.text.tools import FunctionTool

Begin: TypeAlias = Callable[[str], Sink]
"""Such a function is given a call's name, and returns the sink for that call's arguments."""


@dataclass
class Calls:
    """This records how calls that follow one another were written."""

    are_whole: bool = True  # Otherwise the last one's JSON is left unclosed, so that no client takes it for complete.
    are_closed: bool = True  # The last one had its closing marker.
    are_exact: bool = True  # Each bare value had its closing marker.
    end: int = 0  # the position after them


class ReadsCalls(Protocol):
    """This is what the readers of prose ask of a reader of calls."""

    def may_begin_line(self, character: str) -> bool:
        """Say whether a call that lacks its opener could begin so, where no other marker would announce it."""

    def begins(self) -> Reading[bool]:
        """Say whether a call begins here."""

    def only_shows_syntax(self) -> Reading[bool]:
        """Say whether the calls that begin here name no tool that was offered, and a sentence goes on after them."""

    def rehearse(self) -> Reading[Calls | None]:
        """Find how far the calls that begin here go, which may be an example, and take nothing."""

    def read(self, begin: Begin) -> Reading[Calls]:
        """Read the call that begins here, and any that follow at once."""


class CallReader:
    """This reader finds where calls begin and end, and leaves their heads and their arguments to others."""

    def __init__(
        self, scanner: Scanner, syntax: ToolSyntax, tools: Mapping[str, FunctionTool], *, forced: bool
    ) -> None:
        """Calls are `forced` if a grammar holds them to the syntax."""
        self._scanner = scanner
        self._syntax = syntax
        self._tools = tools
        self._forced = forced
        self._heads = HeadReader(scanner, syntax, tools)
        self._to_heads = Lookahead(scanner)
        self._to_ends = Lookahead(scanner)
        self._past_values = Lookahead(scanner)
        self._past_unknown = Lookahead(scanner)

    def may_begin_line(self, character: str) -> bool:
        if self._syntax.is_json:
            return character == "{"
        return self._heads.may_begin_name(character)

    def begins(self) -> Reading[bool]:
        """Say whether a call begins here. One that lacks its opener is known only by its closer."""
        head = yield from self._to_heads(self._heads.read())
        if head is None or head.has_opener:
            return head is not None
        if self._forced:
            return False
        return bool((yield from self._to_ends(self._is_closed_call())))

    def only_shows_syntax(self) -> Reading[bool]:
        if self._forced:
            return False
        return bool((yield from self._past_unknown(self._are_unknown_in_sentence())))

    def rehearse(self) -> Reading[Calls | None]:
        return (yield from self._to_ends(self.read(unheard, may_be_example=True)))

    def read(self, begin: Begin, *, may_be_example: bool = False) -> Reading[Calls]:
        scanner = self._scanner
        doubts = self._doubts(may_be_example=may_be_example)
        calls = Calls()
        head = yield from scanner.attempt(self._heads.read())
        while head:
            yield from self._read_rest(head, begin, doubts, calls)
            if not calls.are_whole:
                break
            head = yield from scanner.attempt(self._next_head())
        if calls.are_whole:
            yield from self._close_section()
        calls.end = scanner.position
        return calls

    def _is_closed_call(self) -> Reading[bool]:
        """Say whether a whole call with its closer comes next, and no sentence goes on after it."""
        head = yield from self._heads.read()
        assert head
        calls = Calls()
        yield from self._read_rest(head, unheard, Doubts.ALL, calls)
        if not (calls.are_whole and calls.are_closed):
            return False
        yield from self._scanner.skip(*self._syntax.section_closers)
        return not (yield from sentence_goes_on(self._scanner))

    def _are_unknown_in_sentence(self) -> Reading[bool]:
        calls = Calls()
        head = yield from self._heads.read()
        while head:
            if head.name in self._tools:
                return False
            yield from self._read_rest(head, unheard, Doubts.ALL, calls)
            if not calls.are_whole:
                return False
            head = yield from self._scanner.attempt(self._next_head())
            if head and not self._tools:  # Calls are forbidden, so a model that repeats one must be ended now.
                return False
        yield from self._close_section()
        return (yield from sentence_goes_on(self._scanner))

    def _doubts(self, *, may_be_example: bool) -> Doubts:
        if self._forced:
            return Doubts.NONE
        return Doubts.FEW if may_be_example else Doubts.ALL

    def _next_head(self) -> Reading[Head | None]:
        scanner = self._scanner
        head = yield from scanner.attempt(self._next_in_section())
        if head:
            return head
        yield from self._close_section()
        yield from scanner.space()
        if not (yield from self.begins()):
            return None
        return (yield from self._heads.read())

    def _next_in_section(self) -> Reading[Head | None]:
        """Read the head of a call for which the opener of the one before it counts too."""
        if self._syntax.is_json:
            has_comma = yield from self._scanner.skip(",")
            return (yield from self._heads.in_object(is_doubtful=not has_comma))
        if self._syntax.shares_opener:
            return (yield from self._heads.read(after_call=True))
        return None

    def _read_rest(self, head: Head, begin: Begin, doubts: Doubts, calls: Calls) -> Reading[None]:
        """Read a call's arguments and closers, and note in `calls` how that went."""
        scanner = self._scanner
        syntax = self._syntax
        sink = begin(head.name)
        tool = self._tools.get(head.name)
        if head.arguments is not None:
            sink(head.arguments)
        elif syntax.argument:
            keys = KeyReader(scanner, syntax, tool)
            values = BareReader(
                scanner, syntax, keys=keys, heads=self._heads, lookahead=self._past_values, doubts=doubts
            )
            calls.are_whole = yield from PairReader(scanner, syntax, tool, keys=keys, values=values).read(sink)
            calls.are_exact &= values.is_exact
        else:
            calls.are_whole = yield from self._read_json(tool, sink)
        if calls.are_whole:
            calls.are_closed = yield from self._close_call()

    def _close_call(self) -> Reading[bool]:
        """Take the call's closers, which may be missing or doubled. Say whether it had any that it should have."""
        scanner = self._scanner
        syntax = self._syntax
        scanner.ran_out = False
        while not syntax.argument and (yield from scanner.skip("}")):
            pass
        if syntax.is_json and syntax.closers:
            yield from scanner.skip("]")
        yield from scanner.skip(*(word for word in syntax.after_arguments if word not in syntax.closers))
        is_closed = False
        while (yield from scanner.skip(*syntax.closers)):
            is_closed = True
        scanner.drop_unfinished()
        return is_closed or not syntax.closers

    def _read_json(self, tool: FunctionTool | None, sink: Sink) -> Reading[bool]:
        scanner = self._scanner
        syntax = self._syntax
        scanner.ran_out = False
        enders = (*syntax.after_arguments, *syntax.section_closers, *syntax.openers)
        inner = None if self._forced else self._past_values
        if not (yield from value_reader(scanner, syntax, sink, enders, inner=inner).read()):
            scanner.drop_unfinished()
            return False
        while key := (yield from scanner.attempt(self._further_member())):
            if tool and key in tool.properties:  # The model closed the arguments too soon.
                return False
        return True

    def _further_member(self) -> Reading[str | None]:
        """Take a member that follows the arguments, and return its key."""
        scanner = self._scanner
        if not (yield from scanner.skip(",")):
            return None
        key = yield from self._heads.member_key()
        if not key or not (yield from value_reader(scanner, self._syntax, ignore, self._syntax.closers).read()):
            return None
        return key

    def _close_section(self) -> Reading[None]:
        self._scanner.ran_out = False
        if not (yield from self._scanner.attempt(self._section_closer())):
            self._scanner.drop_unfinished()

    def _section_closer(self) -> Reading[bool]:
        syntax = self._syntax
        if syntax.is_json:
            yield from self._scanner.skip(",")
        # A marker may be doubled.
        return (yield from self._scanner.skip(*words(syntax.section_tail), *syntax.section_closers))


def sentence_goes_on(scanner: Scanner) -> Reading[bool]:
    space = yield from scanner.space()
    return "\n" not in space and (yield from scanner.peek()) not in ("", "<")


def unheard(name: str) -> Sink:
    """Begin a call that is only being looked at."""
    return ignore
