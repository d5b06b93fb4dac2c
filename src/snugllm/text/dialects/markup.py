"""These are the terms in which a family's reasoning and tool calls are described: markers, frames and syntaxes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple, TypeAlias

from snugllm.text.dialects.elements import ElementSyntax, bare
from snugllm.text.tools import to_json

TAG = re.compile(r"<[^<>\s]+>")
BARE_KEY = r"[^\s\x00-\x1f<>\x22'\\:,{}\[\]](?:[^\x00-\x1f<>\x22\\:,{}]{0,126}[^\s\x00-\x1f<>\x22\\:,{}])?"
"""Where strings stand between markers, such a key needs none. Python and llguidance both read this expression."""

_WORD = re.compile(r"<\w+ name=|<[^<>\s]*>?|[^<\s]+")
_QUOTE_OF_NAME = re.compile(r'(?<==)"$|^"(?=>)')


@dataclass(frozen=True)
class ReasoningSyntax:
    """This says between which markers a family writes its reasoning."""

    opener: str
    closer: str
    label: str = ""  # a word after the opener, which is no part of the reasoning
    starts_open: bool = False  # Every answer begins with reasoning, whether or not it has the opener.

    @property
    def markers(self) -> tuple[str, str]:
        return self.opener, self.closer

    def is_opened_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opener + self.label)

    def split(self, answer: str) -> tuple[str, str]:
        """Return the reasoning and the content of an unparsed answer.

        Its prompt may have held the opener. A template that writes a label looks for the opener all the same.
        """
        thoughts, closer, content = answer.partition(self.closer)
        thoughts = thoughts.strip()
        if not closer or (self.label and not thoughts.startswith(self.opener)):
            return "", answer
        return thoughts.removeprefix(self.opener + self.label).strip(), content.lstrip()


THINK_TAGS = ReasoningSyntax(opener="<think>", closer="</think>")


class Frame(NamedTuple):
    """A frame is the text before a name, between the name and its value, and after the value."""

    head: str
    middle: str
    tail: str


@dataclass(frozen=True)
class ToolSyntax:
    """A syntax says how a family writes tool calls. Its texts are exact for writing, and are read by their `words`."""

    sign: str  # a regular expression that the family's chat templates match
    call: Frame
    argument: Frame | None = None  # None where the arguments are one JSON object
    between: str = ""  # one call and the next
    section_head: str = ""  # before all the calls of a turn
    section_tail: str = ""  # after them
    numbered: bool = False  # The name is followed by a colon and the call's number in the conversation.
    other_openers: tuple[str, ...] = ()
    quote: str = ""  # If there is one, the arguments' JSON has it around strings, which have no escapes, and bare keys.

    @property
    def is_json(self) -> bool:
        """Say whether a call is one JSON object, which holds the name too."""
        return '"name"' in self.call.head

    @property
    def quotes_names(self) -> bool:
        """Say whether a tool's name and its keys are XML attributes, as in `<invoke name="find">`."""
        return self.call.head.endswith('="')

    @property
    def shares_opener(self) -> bool:
        """Say whether calls with bare values stand in one section, so that only the first has an opener before it."""
        return bool(self.argument and self.section_head)

    @property
    def may_lack_opener(self) -> bool:
        """Say whether the other markers show where a call begins and ends, if the model leaves out its opener."""
        return self.shares_opener or not (self.section_head or self.quote)

    @cached_property
    def openers(self) -> tuple[str, ...]:
        """Return the markers that announce a call."""
        first_words = (*words(self.section_head)[:1], *words(self.call.head)[:1])
        tags = [word for word in first_words if TAG.fullmatch(word)]
        return (*tags, *self.other_openers)

    @cached_property
    def before_name(self) -> tuple[str, ...]:
        """Return the words between a call's opener and the tool's name."""
        return tuple(word for word in words(self.call.head) if word not in self.openers)

    @cached_property
    def call_starts(self) -> tuple[str, ...]:
        """Return the words at which a call may begin. A line break stands for the start of the next line."""
        if not self.may_lack_opener:
            return self.openers
        after_opener = self.before_name[:1]
        is_announced = any(word.startswith("<") for word in after_opener)
        if is_announced:
            return (*self.openers, *after_opener)
        return (*self.openers, *after_opener, "\n")

    @cached_property
    def after_arguments(self) -> tuple[str, ...]:
        """Return the words that end a call, not counting JSON's own brace."""
        return words(self.call.tail.removeprefix("}"))

    @cached_property
    def closers(self) -> tuple[str, ...]:
        """Return the markers that close a call."""
        return tuple(TAG.findall(self.call.tail))

    @cached_property
    def section_closers(self) -> tuple[str, ...]:
        return tuple(TAG.findall(self.section_tail))

    @cached_property
    def enders(self) -> tuple[str, ...]:
        """Return the markers that show that a call is over. The section's closer does so if the call lacks its own."""
        return (*self.closers, *self.section_closers)

    @cached_property
    def markers(self) -> tuple[str, ...]:
        """Return all the whole tags of the syntax. A vocabulary may have a token for any of them."""
        texts = (self.section_head, self.section_tail, *self.call, *(self.argument or ()), *self.other_openers)
        tags = [tag for text in (*texts, self.quote) for tag in TAG.findall(text)]
        return tuple(dict.fromkeys(tags))

    def call_id(self, name: str, number: int) -> str:
        """Return the id that a model with `numbered` calls gives to one."""
        prefix = words(self.call.head)[-1]
        return f"{prefix}{name}:{number}"

    def write(self, calls: Sequence[tuple[str, Mapping[str, Any]]], first_number: int = 0) -> str:
        """Return calls, each a name and its arguments, as the model would have written them."""
        head, middle, tail = self.call
        written = []
        for number, (name, arguments) in enumerate(calls, first_number):
            label = f"{name}:{number}" if self.numbered else name
            written.append(head + label + middle + self._write_arguments(arguments) + tail)
        return self.section_head + self.between.join(written) + self.section_tail

    def _write_arguments(self, arguments: Mapping[str, Any]) -> str:
        if self.quote:
            return self._write_marked(arguments)
        if self.argument is None:
            return to_json(arguments)
        head, middle, tail = self.argument
        return "".join(head + key + middle + bare(value) + tail for key, value in arguments.items())

    def _write_marked(self, value: Any) -> str:
        if isinstance(value, str):
            return self.quote + value + self.quote
        if isinstance(value, list):
            return f"[{','.join(map(self._write_marked, value))}]"
        if not isinstance(value, Mapping):
            return to_json(value)
        members = []
        for key, member in value.items():
            spelt = key if re.fullmatch(BARE_KEY, key) else self._write_marked(key)
            members.append(f"{spelt}:{self._write_marked(member)}")
        return f"{{{','.join(members)}}}"


CallSyntax: TypeAlias = ToolSyntax | ElementSyntax


@cache
def words(text: str) -> tuple[str, ...]:
    """Return the parts of a syntax's text that a reader looks for. White space and a name's quotes are left out."""
    return tuple(_WORD.findall(_QUOTE_OF_NAME.sub("", text)))
