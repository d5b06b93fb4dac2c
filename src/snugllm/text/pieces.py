"""An answer streams as pieces, which add up to a message."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal, NamedTuple, TypeAlias

Kind: TypeAlias = Literal["reasoning", "content", "call", "arguments"]


class Piece(NamedTuple):
    """A piece is some more of the reasoning, the content or a call's arguments, or it is the start of a call."""

    kind: Kind
    text: str  # of a call, its name
    call: int = 0  # which of the answer's calls it belongs to
    call_id: str = ""  # of a call

    def begins_block(self, after: str) -> bool:
        """Say whether a new block of a reply begins with it, if the last was of that kind."""
        return self.kind == "call" or self.kind not in (after, "arguments")


def merged(pieces: Iterable[Piece]) -> list[Piece]:
    """Return the pieces with neighbours of one kind joined."""
    joined = []
    for _, group in groupby(pieces, key=lambda piece: (piece.kind, piece.call)):
        neighbours = list(group)
        text = "".join(piece.text for piece in neighbours)
        joined.append(neighbours[0]._replace(text=text))
    return joined


@dataclass
class Call:
    id: str
    name: str
    arguments: str = ""  # JSON


@dataclass
class Answer:
    """An answer is what the pieces of one generation add up to."""

    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)

    @classmethod
    def of(cls, pieces: Iterable[Piece]) -> "Answer":
        answer = cls()
        for piece in merged(pieces):
            if piece.kind == "reasoning":
                answer.reasoning += piece.text
            elif piece.kind == "content":
                answer.content += piece.text
            elif piece.kind == "call":
                answer.calls.append(Call(id=piece.call_id, name=piece.text))
            else:
                answer.calls[piece.call].arguments += piece.text
        return answer

    def message(self) -> dict[str, Any]:
        """Return the answer as a message in OpenAI's form. Clients know the reasoning by either of two names."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.calls and not self.content:
            message["content"] = None
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
            message["reasoning"] = self.reasoning
        if self.calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.calls
            ]
        return message
