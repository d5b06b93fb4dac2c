"""These are the items of a response's `output`. Each gathers its text, and knows the events that stream it."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, TypeAlias

from snugllm.server.responses.sealing import seal
from snugllm.server.responses.tools import NamedTool
from snugllm.text.tools import read_custom_input

Happening: TypeAlias = tuple[str, dict[str, Any]]  # an event's type and its own fields


class OutputItem(ABC):
    type: ClassVar[str]
    id_prefix: ClassVar[str]

    def __init__(self, index: int) -> None:
        self.status = "in_progress"
        self.texts: list[str] = []
        self._id = f"{self.id_prefix}_{uuid.uuid4().hex}"
        self._index = index
        self._place: dict[str, Any] = {"item_id": self._id, "output_index": index}

    def whole(self) -> dict[str, Any]:
        return {"id": self._id, "type": self.type, "status": self.status, **self._fields()}

    def opening(self) -> Iterator[Happening]:
        yield "response.output_item.added", {"output_index": self._index, "item": self.whole()}

    @abstractmethod
    def delta(self, text: str) -> Happening | None:
        """Return the event for some more of the text, unless it is held back."""

    def closing(self) -> Iterator[Happening]:
        yield "response.output_item.done", {"output_index": self._index, "item": self.whole()}

    @property
    def _text(self) -> str:
        return "".join(self.texts)

    @abstractmethod
    def _fields(self) -> dict[str, Any]: ...


class _ProseOutput(OutputItem):
    """Such an item has one part, which is added after the item."""

    part_type: ClassVar[str]
    part_fields: ClassVar[dict[str, Any]] = {}
    event_fields: ClassVar[dict[str, Any]] = {}

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._place["content_index"] = 0

    def opening(self) -> Iterator[Happening]:
        yield from super().opening()
        yield "response.content_part.added", {**self._place, "part": self._part()}

    def delta(self, text: str) -> Happening:
        return f"response.{self.part_type}.delta", {**self._place, "delta": text, **self.event_fields}

    def closing(self) -> Iterator[Happening]:
        yield f"response.{self.part_type}.done", {**self._place, "text": self._text, **self.event_fields}
        yield "response.content_part.done", {**self._place, "part": self._part()}
        yield from super().closing()

    def _part(self) -> dict[str, Any]:
        return {"type": self.part_type, "text": self._text, **self.part_fields}

    def _content(self) -> list[dict[str, Any]]:
        return [self._part()] if self.texts else []


class MessageOutput(_ProseOutput):
    type = "message"
    id_prefix = "msg"
    part_type = "output_text"
    part_fields: ClassVar = {"annotations": [], "logprobs": []}
    event_fields: ClassVar = {"logprobs": []}

    def _fields(self) -> dict[str, Any]:
        return {"role": "assistant", "content": self._content()}


class ReasoningOutput(_ProseOutput):
    type = "reasoning"
    id_prefix = "rs"
    part_type = "reasoning_text"

    def __init__(self, index: int, *, is_sealed: bool) -> None:
        super().__init__(index)
        self._is_sealed = is_sealed

    def _fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"summary": [], "content": self._content()}
        if self._is_sealed and self.texts:
            fields["encrypted_content"] = seal(self._text)
        return fields


class _CallOutput(OutputItem):
    def __init__(self, index: int, call_id: str, tool: NamedTool) -> None:
        super().__init__(index)
        self._call = {"call_id": call_id, "name": tool.name}
        if tool.namespace:
            self._call["namespace"] = tool.namespace


class FunctionCallOutput(_CallOutput):
    type = "function_call"
    id_prefix = "fc"

    def delta(self, text: str) -> Happening:
        return "response.function_call_arguments.delta", {**self._place, "delta": text}

    def closing(self) -> Iterator[Happening]:
        yield "response.function_call_arguments.done", {**self._place, "arguments": self._text}
        yield from super().closing()

    def _fields(self) -> dict[str, Any]:
        return {**self._call, "arguments": self._text}


class CustomCallOutput(_CallOutput):
    """The model writes the input inside JSON, so it is sent when the call has ended."""

    type = "custom_tool_call"
    id_prefix = "ctc"

    def delta(self, text: str) -> None:
        return None

    def closing(self) -> Iterator[Happening]:
        text = read_custom_input(self._text)
        yield "response.custom_tool_call_input.delta", {**self._place, "delta": text}
        yield "response.custom_tool_call_input.done", {**self._place, "input": text}
        yield from super().closing()

    def _fields(self) -> dict[str, Any]:
        return {**self._call, "input": read_custom_input(self._text)}
