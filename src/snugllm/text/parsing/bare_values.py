"""This module finds the end of a value that stands bare between markers, any of which may also be part of it.

A marker ends a value only if what may follow a value does follow. Where the text fits either way, the reader looks
further for a closer that nothing else has opened: such a stray one shows that the value goes on.
"""

import re
import sys
from enum import Enum, auto

from snugllm.text.dialects.markup import ToolSyntax, words
from snugllm.text.parsing.heads import HeadReader
from snugllm.text.parsing.keys import Key, KeyReader, take_quote
from snugllm.text.parsing.scanner import Lookahead, Reading, Scanner, Sink, ignore

_NAME = re.compile(r"[^\s<>]*")


class Doubts(Enum):
    """This says how far to look when it is not plain whether a value has ended."""

    NONE = auto()  # A grammar holds the call, so it has no slips, and only a call in a value holds what would end it.
    FEW = auto()  # The call may be an example, and the prose after it may mention markers.
    ALL = auto()


class BareReader:
    """This reads the values of one call."""

    def __init__(
        self,
        scanner: Scanner,
        syntax: ToolSyntax,
        *,
        keys: KeyReader,
        heads: HeadReader,
        lookahead: Lookahead,
        doubts: Doubts,
    ) -> None:
        assert syntax.argument
        self.is_exact = True  # Each value had its closer, and held no call that was left open.
        self._scanner = scanner
        self._syntax = syntax
        self._heads = heads
        self._lookahead = lookahead
        self._doubts = doubts
        self._keys = keys
        self._key_opener = words(syntax.argument.head)[0]
        self._closer = words(syntax.argument.tail)[0]
        self._call_opener = words(syntax.call.head)[-1]
        # The line break that the syntax puts before a marker is not part of the value.
        gap = "\n" if syntax.argument.tail.endswith("\n") else ""
        self._next_key = gap + self._key_opener
        followers = (self._key_opener, *syntax.enders)
        self._markers = (
            syntax.argument.tail.rstrip(),
            self._closer,
            self._call_opener,
            *(gap + follower for follower in followers),
            *followers,
        )

    def read(self, sink: Sink, *, may_be_text: bool) -> Reading[bool]:
        """Pass on a value, and take its closer. Say whether it is sure to be whole."""
        scanner = self._scanner
        holds_closer = False
        holds_key = False
        while marker := (yield from scanner.until(self._markers, sink, unsure=ignore)):
            if marker == self._call_opener and self._doubts is Doubts.NONE:
                yield from self._pass_inner_call(sink)
                continue
            is_closer = marker.endswith(self._closer)
            end: int | None
            if marker == self._call_opener:
                end = yield from self._end_of_example()
            else:
                end = yield from scanner.ahead(self._end_of_text(marker, may_be_text=may_be_text, holds_key=holds_key))
            if end is None:
                self.is_exact &= is_closer
                while (yield from scanner.skip(self._closer)):
                    pass
                return is_closer or not holds_closer
            holds_closer |= is_closer
            holds_key |= marker.endswith(self._key_opener)
            sink(scanner.take_to(max(end, scanner.position + len(marker))))
        self.is_exact = False
        return not scanner.cut_off and not holds_closer

    def _pass_inner_call(self, sink: Sink) -> Reading[None]:
        """Pass on an opener in a forced value. If a name and a key follow, go on to the end of that call."""
        scanner = self._scanner
        sink(scanner.take(len(self._call_opener)))
        if (yield from scanner.ahead(self._name_then_key())):
            yield from scanner.until(self._syntax.closers[:1], sink)
            sink(scanner.take(len(self._syntax.closers[0])))

    def _name_then_key(self) -> Reading[bool]:
        scanner = self._scanner
        if not (yield from scanner.run(_NAME)):
            return False
        yield from scanner.skip(*words(self._syntax.call.middle))
        return (yield from scanner.skip(self._key_opener))

    def _end_of_text(self, marker: str, *, may_be_text: bool, holds_key: bool) -> Reading[int | None]:
        """Return None if the value ends at this marker, and otherwise a position up to which it surely goes on."""
        scanner = self._scanner
        here = scanner.position
        scanner.ran_out = False
        is_closed = yield from scanner.skip(self._closer)
        if not is_closed and self._doubts is Doubts.NONE:
            return here
        while is_closed and not may_be_text and (yield from scanner.skip(self._closer)):
            pass

        key = yield from scanner.attempt(self._keys.read())
        if key is None:
            return (yield from self._end_before_call_ends(here, is_closed=is_closed))
        if is_closed and key.is_exact:
            # A value that has opened a pair of its own may go on to a second, for which the tool has no use.
            goes_on = holds_key and self._keys.is_foreign(key.name) and self._doubts is not Doubts.NONE
            return here if goes_on else None
        may_be_slip = self._keys.lacks(key.name) and (is_closed or (marker == self._next_key and key.is_exact))
        if not may_be_slip or self._doubts is Doubts.NONE:
            return here
        comes_again = yield from self._lookahead(self._comes_again(key))
        return here if comes_again else None

    def _end_before_call_ends(self, here: int, *, is_closed: bool) -> Reading[int | None]:
        """Answer for `_end_of_text` where no key follows, so that the value ends only if the call does."""
        scanner = self._scanner
        closers = []
        for closer in self._syntax.closers:
            closers.append((yield from scanner.skip(closer)))
        ends_section = yield from scanner.skip(*self._syntax.section_closers)
        ends_call = any(closers) or ends_section
        is_last = not (yield from scanner.peek_past_space())
        if scanner.is_unfinished:
            return None if is_closed else here
        if is_last:
            return None if is_closed or ends_call else here
        if self._doubts is Doubts.NONE:
            return None if all(closers) else here
        if is_closed and ends_call and self._doubts is Doubts.FEW:
            return None
        if not (is_closed or ends_call):
            return here

        is_before_call = yield from self._lookahead(self._heads.read(after_call=True))
        if is_before_call and is_closed and all(closers):
            return None
        if not is_before_call and not ends_call:
            return here
        stray = yield from self._lookahead(self._stray_closer())
        if stray is None and scanner.cut_off and not is_closed:
            return here
        return stray

    def _end_of_example(self) -> Reading[int]:
        """Return a position up to which a value surely goes on, from a call's opener in it."""
        scanner = self._scanner
        if not (yield from self._lookahead(self._opens_pairs())):
            return scanner.position
        stray = yield from self._lookahead(self._stray_closer())
        if stray is None and scanner.cut_off:
            return sys.maxsize
        self.is_exact &= stray is not None
        return stray or scanner.position

    def _stray_closer(self) -> Reading[int | None]:
        """Return a position just before the next closer of a value that belongs to no call that begins from here on."""
        scanner = self._scanner
        open_calls = 0
        while marker := (yield from scanner.until((self._closer, self._call_opener, "\n"), ignore)):
            position = scanner.position - len("\n")  # A line break may belong to the closer.
            if marker != self._closer:
                if (yield from scanner.attempt(self._opens_pairs())):
                    open_calls += 1
                else:
                    scanner.take(len(marker))
                continue
            scanner.take(len(marker))
            ends_call = yield from scanner.skip(*self._syntax.enders)
            if open_calls:
                open_calls -= ends_call
            elif ends_call or (yield from scanner.ahead(self._keys.read())):
                return position
        return None

    def _opens_pairs(self) -> Reading[bool]:
        """Say whether a call with arguments begins here, at its opener or after a line break."""
        scanner = self._scanner
        if (yield from scanner.attempt(self._opens_exactly())):
            return True
        if (yield from scanner.accept("\n")) and not self._heads.may_begin_name((yield from scanner.peek())):
            return False
        return bool((yield from self._heads.read())) and not (yield from scanner.skip(*self._syntax.enders))

    def _opens_exactly(self) -> Reading[bool]:
        """Say whether the opener, any name and a key come next. An example need not name a tool that was offered."""
        scanner = self._scanner
        if not (yield from scanner.accept(self._call_opener)):
            return False
        yield from take_quote(scanner, self._syntax)
        if not (yield from scanner.run(_NAME)):
            return False
        yield from scanner.skip(*words(self._syntax.call.middle))
        return bool((yield from self._keys.read()))

    def _comes_again(self, key: Key) -> Reading[bool]:
        """Say whether the call gives this key later, after a closer."""
        scanner = self._scanner
        while (yield from scanner.until((self._closer, *self._syntax.enders), ignore)):
            is_closed = yield from scanner.accept(self._closer)
            if (yield from scanner.skip(*self._syntax.enders)):
                if is_closed or (yield from scanner.ahead(self._heads.read(after_call=True))):
                    return False
            elif (yield from scanner.attempt(self._keys.read())) == Key(key.name, is_exact=True):
                return True
        return False
