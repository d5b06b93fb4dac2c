"""This module reads tool calls in a syntax of elements."""

from collections.abc import Mapping

from snugllm.text.dialects.elements import ElementSyntax
from snugllm.text.parsing.calls import Begin, Calls, sentence_goes_on, unheard
from snugllm.text.parsing.element_arguments import ArgumentReader
from snugllm.text.parsing.element_tags import Tag, TagReader
from snugllm.text.parsing.scanner import Lookahead, Reading, Scanner
from snugllm.text.tools import TOOL_NAME, FunctionTool


class ElementCallReader:
    """This reader finds where calls begin and end, and leaves their arguments to another."""

    def __init__(
        self, scanner: Scanner, syntax: ElementSyntax, tools: Mapping[str, FunctionTool], *, forced: bool
    ) -> None:
        """Calls are `forced` if a grammar holds them to the syntax."""
        self._scanner = scanner
        self._syntax = syntax
        self._tools = tools
        self._forced = forced
        self._tags = TagReader(scanner, syntax)
        self._to_ends = Lookahead(scanner)
        self._past_unknown = Lookahead(scanner)

    def may_begin_line(self, character: str) -> bool:
        """Say no, since every call begins with a tag."""
        return False

    def begins(self) -> Reading[bool]:
        return (yield from self._scanner.ahead(self._head(in_section=False))) is not None

    def only_shows_syntax(self) -> Reading[bool]:
        if self._forced or not self._tools:
            return False
        return bool((yield from self._past_unknown(self._are_unknown_in_sentence())))

    def rehearse(self) -> Reading[Calls | None]:
        return (yield from self._to_ends(self.read(unheard)))

    def read(self, begin: Begin) -> Reading[Calls]:
        scanner = self._scanner
        calls = Calls()
        while calls.are_whole and (head := (yield from scanner.attempt(self._head(in_section=True)))):
            yield from self._read_rest(head, begin, calls)
        if calls.are_whole and not scanner.drop_unfinished():
            yield from self._close(*self._syntax.sections)
        calls.end = scanner.position
        return calls

    def _head(self, *, in_section: bool) -> Reading[Tag | None]:
        """Take a call's opening tag and any of a section before it. Outside a section, it must name an offered tool."""
        syntax = self._syntax
        tag = yield from self._tags.read()
        if tag and in_section and tag.closes(*syntax.sections):
            in_section = False
            tag = yield from self._tags.read()
        if tag and tag.opens(*syntax.sections):
            in_section = True
            tag = yield from self._tags.read()
        if not tag or not tag.opens(syntax.call):
            return None
        name = tag.attributes.get(syntax.name_attribute, "")
        return tag if name in self._tools or (in_section and TOOL_NAME.fullmatch(name)) else None

    def _read_rest(self, head: Tag, begin: Begin, calls: Calls) -> Reading[None]:
        """Read a call's arguments and its closer, and note in `calls` how that went."""
        name = head.attributes[self._syntax.name_attribute]
        sink = begin(name)
        if head.is_closing:
            sink("{}")
            return
        arguments = ArgumentReader(self._scanner, self._syntax, self._tags, self._tools.get(name))
        calls.are_whole = yield from arguments.read(sink)
        calls.are_exact &= arguments.is_exact
        calls.are_closed = yield from self._close(self._syntax.call)

    def _close(self, *names: str) -> Reading[bool]:
        """Take an element's closer, which may be missing or doubled. Say whether there was one."""
        is_closed = False
        while (tag := (yield from self._tags.peek())) and tag.closes(*names):
            self._scanner.take_to(tag.end)
            is_closed = True
        self._scanner.drop_unfinished()
        return is_closed

    def _are_unknown_in_sentence(self) -> Reading[bool]:
        calls = Calls()
        while head := (yield from self._scanner.attempt(self._head(in_section=True))):
            if head.attributes[self._syntax.name_attribute] in self._tools:
                return False
            yield from self._read_rest(head, unheard, calls)
            if not calls.are_whole:
                return False
        yield from self._close(*self._syntax.sections)
        return (yield from sentence_goes_on(self._scanner))
