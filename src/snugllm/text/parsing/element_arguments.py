"""In a syntax of elements, each argument is an element that gives its value's type. This makes JSON of them."""

from snugllm.text import schemas
from snugllm.text.dialects.elements import ElementSyntax
from snugllm.text.parsing.element_tags import Tag, TagReader
from snugllm.text.parsing.repair import JsonReader, is_spare
from snugllm.text.parsing.scanner import Reading, Scanner, Sink, ignore
from snugllm.text.parsing.values import ValueWriter, container_begun_by
from snugllm.text.tools import FunctionTool, to_json

_JSON = "json"  # Kimi-K3 has this element for arguments that are one object.


class ArgumentReader:
    """This reads the arguments of one call."""

    def __init__(self, scanner: Scanner, syntax: ElementSyntax, tags: TagReader, tool: FunctionTool | None) -> None:
        self.is_exact = True  # Each value had its closer.
        self._scanner = scanner
        self._syntax = syntax
        self._tags = tags
        self._tool = tool
        self._given: set[str] = set()
        starts = (tags.start, tags.end)
        self._markers = (*(syntax.gap + start for start in starts), *starts)

    def read(self, sink: Sink) -> Reading[bool]:
        """Pass the object on, and say whether it is whole. The call's own closer is left unread."""
        scanner = self._scanner
        tag = yield from self._tags.peek()
        if (tag and tag.opens(_JSON)) or (yield from scanner.peek_past_space()) == "{":
            return (yield from self._object(tag, sink))
        while tag and (key := self._key_of(tag)) is not None:
            scanner.take_to(tag.end)
            sink(", " if self._given else "{")
            sink(f"{to_json(key)}: ")
            self._given.add(key)
            if not (yield from self._value(key, tag, sink)):
                return False
            tag = yield from self._tags.peek()
        if not (yield from self._ends_call(tag)):
            scanner.drop_unfinished()
            sink("" if self._given else "{")
            return False
        sink("}" if self._given else "{}")
        return True

    def _key_of(self, tag: Tag) -> str | None:
        """Return the key, if the tag opens an argument."""
        syntax = self._syntax
        return tag.attributes.get(syntax.key_attribute) if tag.opens(syntax.argument) else None

    def _ends_call(self, tag: Tag | None) -> Reading[bool]:
        """Say whether the call ends at this tag, which comes next. The end of the model's turn also ends it."""
        syntax = self._syntax
        if tag:
            return tag.closes(syntax.call, *syntax.sections) or tag.opens(syntax.call)
        return (yield from self._scanner.ends_turn())

    def _object(self, opening: Tag | None, sink: Sink) -> Reading[bool]:
        """Read arguments that are written as one object."""
        scanner = self._scanner
        if opening:
            scanner.take_to(opening.end)
        if (yield from scanner.peek_past_space()) != "{":
            sink("{")
            return False
        is_whole = yield from self._json(sink)
        closing = yield from self._tags.peek()
        if closing and closing.closes(_JSON):
            scanner.take_to(closing.end)
        return is_whole

    def _json(self, sink: Sink) -> Reading[bool]:
        scanner = self._scanner
        scanner.ran_out = False
        is_whole = yield from JsonReader(scanner, sink, (self._tags.start, self._tags.end)).read()
        if not is_whole:
            scanner.drop_unfinished()
        return is_whole

    def _value(self, key: str, tag: Tag, sink: Sink) -> Reading[bool]:
        if tag.is_closing:
            sink('""')
            return True
        types = self._types(key, tag)
        if types and "string" not in types:
            first = yield from self._scanner.peek_past_space()
            if first == '"' or container_begun_by(first) in types:
                rest: list[str] = []
                is_whole = (yield from self._json(sink)) and (yield from self._text(rest.append))
                return is_whole and is_spare(rest)
        writer = ValueWriter(types, sink)
        is_whole = yield from self._text(writer.write)
        if is_whole:
            writer.close()
        return is_whole

    def _types(self, key: str, tag: Tag) -> set[str]:
        """Return a value's possible types. The schema decides if the tag gives none, or a string where none fits."""
        syntax = self._syntax
        listed = self._tool.types_of(key) if self._tool else set()
        label = tag.attributes.get(syntax.type_attribute)
        if label is None:
            return listed
        if label != syntax.type_label("string"):
            return set(schemas.TYPES) - {"string"}
        return {"string"} if not listed or "string" in listed else listed

    def _text(self, sink: Sink) -> Reading[bool]:
        """Pass on a value, which may hold tags and whole calls, and take its closer. Say whether it is whole."""
        scanner = self._scanner
        syntax = self._syntax
        holds_call = False
        holds_closer = False
        inner_arguments = 0  # that are open
        while marker := (yield from scanner.until(self._markers, sink, unsure=ignore)):
            tag = yield from self._tags.peek()
            if tag is None:
                if scanner.drop_unfinished():
                    return False
                sink(scanner.take(len(marker)))
                continue
            if tag.closes(syntax.argument):
                if not inner_arguments and (yield from scanner.ahead(self._ends_value())):
                    sink((yield from scanner.space()))
                    scanner.take_to(tag.end)
                    return True
                holds_closer = True
                inner_arguments = max(0, inner_arguments - 1)
            elif not holds_call and (yield from self._follows_value(tag)):
                self.is_exact = False
                return not holds_closer
            holds_call |= tag.opens(syntax.call)
            inner_arguments += holds_call and tag.opens(syntax.argument)
            sink(scanner.take_to(tag.end))
        self.is_exact = False
        return not scanner.cut_off and not holds_closer

    def _ends_value(self) -> Reading[bool]:
        """Take a value's closer, and say whether the next argument or the end of the call follows."""
        scanner = self._scanner
        yield from self._tags.read()
        tag = yield from self._tags.peek()
        if tag and self._key_of(tag) is not None:
            return True
        return scanner.is_unfinished or (yield from self._ends_call(tag))

    def _follows_value(self, tag: Tag) -> Reading[bool]:
        """Say whether this tag shows that a value has ended without its closer."""
        key = self._key_of(tag)
        if key is not None:
            return self._tool is not None and key in self._tool.properties and key not in self._given
        return tag.closes(self._syntax.call) and (yield from self._scanner.ahead(self._ends_value()))
