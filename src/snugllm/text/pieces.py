"""An answer, as the pieces that stream and as the message that they add up to."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal, NamedTuple, TypeAlias

Kind: TypeAlias = Literal["reasoning", "content", "call", "arguments"]


class Piece(NamedTuple):
    kind: Kind
    text: str  # of a call, its name
    call: int = 0  # which of the answer's calls it belongs to
    call_id: str = ""  # of a call


def merged(pieces: Iterable[Piece]) -> list[Piece]:
    """With neighbours of one kind joined."""
    groups = (list(group) for _, group in groupby(pieces, key=lambda piece: (piece.kind, piece.call)))
    return [group[0]._replace(text="".join(piece.text for piece in group)) for group in groups]


@dataclass
class Call:
    id: str
    name: str
    arguments: str = ""  # JSON


@dataclass
class Answer:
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
                answer.calls.append(Call(piece.call_id, piece.text))
            else:
                answer.calls[piece.call].arguments += piece.text
        return answer

    def message(self) -> dict[str, Any]:
        """In OpenAI's form. Clients know the reasoning by either of two names."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content or (None if self.calls else "")}
        if self.reasoning:
            message["reasoning_content"] = message["reasoning"] = self.reasoning
        if self.calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.calls
            ]
        return message
