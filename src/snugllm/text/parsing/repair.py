"""This module reads JSON as models write it. Valid JSON passes unchanged, and a slip with one reading is put right."""

import re
from collections.abc import Iterable

import msgspec

from snugllm.text.parsing.scanner import Reading, Scanner, Sink, ignore
from snugllm.text.schemas import NUMBER
from snugllm.text.tools import to_json

_CLOSERS = {"{": "}", "[": "]"}
_QUOTES = ('"', "'")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_SCALAR = re.compile(f"true|false|null|{NUMBER}")
_SPACE = re.compile(r"[ \t\r\n]*")
_BARE_VALUE = re.compile(r"""[^\s,:\[\]{}"'<`]*""")
_BARE_KEY = re.compile(r"[\w$-]*")
_HEX_DIGITS = re.compile(r"[0-9a-fA-F]*")
_CLOSERS_AND_SPACE = re.compile(r"[\]}\s]*")


class JsonReader:
    """This reads one value. What reaches the sink is whole, valid JSON exactly if `read` returns True."""

    def __init__(self, scanner: Scanner, sink: Sink, enders: tuple[str, ...] = ()) -> None:
        """Outside strings, any of `enders` closes what is still open, as does the end of the model's turn."""
        self._scanner = scanner
        self._sink = sink
        self._enders = enders
        self._closers: list[str] = []  # of the open arrays and objects

    def read(self) -> Reading[bool]:
        scanner = self._scanner
        yield from scanner.space()
        while True:
            first = yield from scanner.peek()
            if first in _CLOSERS:
                self._closers.append(_CLOSERS[first])
                self._sink(scanner.take(1))
                self._sink((yield from scanner.run(_SPACE)))
                has_member = (yield from scanner.peek()) != self._closers[-1]
            elif (yield from self._scalar()):
                has_member = False
            else:
                return False
            if not has_member and not (yield from self._after_value()):
                return False
            if not self._closers:
                return True
            if self._closers[-1] == "}" and not (yield from self.key()):
                return False

    def key(self) -> Reading[bool]:
        """Read a key, which need not be in quotes, and its colon."""
        scanner = self._scanner
        if (yield from scanner.peek()) in _QUOTES:
            is_key = yield from self._string(may_hold_quotes=False)
        else:
            word = yield from scanner.run(_BARE_KEY)
            is_key = bool(word) and (yield from scanner.peek_past_space()) == ":"
            if is_key:
                self._sink(to_json(word))
        space = yield from scanner.run(_SPACE)
        if not is_key or not (yield from scanner.accept(":")):
            return False
        self._sink(space + ":")
        self._sink((yield from scanner.run(_SPACE)))
        return True

    def may_begin_value(self) -> Reading[bool]:
        """Say whether a value may come next, rather than a placeholder such as `...` or `<name>`."""
        return (yield from self._scanner.peek()) not in ("", "<", ".", ",", "}")

    def _after_value(self) -> Reading[bool]:
        """Read closers, up to the next member or the end of the whole value. Commas may be missing or spare."""
        scanner = self._scanner
        while self._closers:
            before = yield from scanner.run(_SPACE)
            has_comma = yield from scanner.accept(",")
            after = yield from scanner.run(_SPACE)
            following = yield from scanner.peek()
            if following == self._closers[-1]:
                self._closers.pop()
                self._sink(before + after + scanner.take(1))
            elif not following and has_comma:
                return False
            elif (yield from scanner.ahead(self._only_closers_remain())):
                self._sink("".join(reversed(self._closers)))
                self._closers.clear()
            elif has_comma or (before and following == '"'):
                self._sink(f"{before},{after}")
                return True
            else:
                return False
        return True

    def _only_closers_remain(self) -> Reading[bool]:
        yield from self._scanner.run(_CLOSERS_AND_SPACE)
        return (yield from self._is_at_end())

    def _is_at_end(self) -> Reading[bool]:
        for ender in self._enders:
            if (yield from self._scanner.sees(ender)):
                return True
        return not (yield from self._scanner.peek()) and not self._scanner.cut_off

    def _scalar(self) -> Reading[bool]:
        scanner = self._scanner
        if (yield from scanner.peek()) in _QUOTES:
            return (yield from self._string(may_hold_quotes=bool(self._closers)))
        word = yield from scanner.run(_BARE_VALUE)
        if not word or (not (yield from scanner.peek()) and scanner.cut_off):
            return False
        word = _PYTHON_WORDS.get(word, word)
        self._sink(word if _SCALAR.fullmatch(word) else to_json(word))
        return True

    def _string(self, *, may_hold_quotes: bool) -> Reading[bool]:
        """Read a string. Quotes that it holds without escapes must come in pairs."""
        scanner = self._scanner
        quote = scanner.take(1)
        is_in_pair = False
        self._sink('"')
        while mark := (yield from scanner.until((quote, "\\"), self._write_escaped)):
            scanner.take(1)
            if mark == "\\":
                self._sink((yield from self._escape(quote)))
                continue
            if is_in_pair and (yield from scanner.peek_past_space()) == ":":
                return False  # That pair was around a key, so the string before it lacks its closing quote.
            if not is_in_pair and (not may_hold_quotes or (yield from scanner.ahead(self._may_follow_value()))):
                self._sink('"')
                return True
            is_in_pair = not is_in_pair
            self._write_escaped(quote)
        return False

    def _may_follow_value(self) -> Reading[bool]:
        space = yield from self._scanner.space()
        following = yield from self._scanner.peek()
        if following in ("", ",", ":", "]", "}") or (space and following == '"'):
            return True
        return (yield from self._is_at_end())

    def _escape(self, quote: str) -> Reading[str]:
        """Read what follows a backslash. One that JSON does not know means what it does in Python."""
        scanner = self._scanner
        letter = yield from scanner.peek()
        if not letter:
            return ""
        if letter == "'":
            return scanner.take(1)
        if letter in '"\\/bfnrt':
            return "\\" + scanner.take(1)
        if letter == "u" or (letter == "x" and quote == "'"):
            scanner.take(1)
            length = 4 if letter == "u" else 2
            digits = yield from scanner.run(_HEX_DIGITS, most=length)
            if len(digits) == length:
                return f"\\u{digits:0>4}"
            if not (yield from scanner.peek()):
                return ""
            return f"\\\\{letter}{digits}"
        return "\\\\"

    def _write_escaped(self, text: str) -> None:
        self._sink(escaped(text))


def escaped(text: str) -> str:
    """Return a text as it stands between the quotes of a JSON string."""
    return msgspec.json.encode(text)[1:-1].decode()


def collect_json(scanner: Scanner, enders: tuple[str, ...] = ()) -> Reading[str | None]:
    """Read one value whole. The result is None if it is beyond repair."""
    parts: list[str] = []
    is_whole = yield from JsonReader(scanner, parts.append, enders).read()
    return "".join(parts) if is_whole else None


def repaired(text: str) -> str | None:
    """Return the valid JSON that a whole text stands for, if there is any."""
    scanner = _scanner_of(text, cut_off=False)
    results: list[str | None] = []

    def read() -> Reading[None]:
        results.append((yield from collect_json(scanner)))

    next(read(), None)
    rest = scanner.take(len(text))
    return None if rest.strip() else results[0]


def may_begin_json(text: str) -> bool:
    """Say whether a text is the start of a JSON value, or a whole one with only a marker after it."""
    scanner = _scanner_of(text, cut_off=True)
    next(JsonReader(scanner, ignore).read(), None)
    return scanner.take(len(text)).lstrip()[:1] in ("", "<")


def is_spare(rest: Iterable[str]) -> bool:
    """Say whether the text after a value has only the brackets that a model may write too many of."""
    return not "".join(rest).strip("]} \t\r\n")


def _scanner_of(text: str, *, cut_off: bool) -> Scanner:
    scanner = Scanner()
    scanner.feed(text)
    scanner.end(cut_off=cut_off)
    return scanner
