"""Snug reads only text, so a picture or a document in a conversation becomes a note that tells the model so.

A client sends its whole history with each request. Refusing a part that stays there would end the conversation.
"""

import logging
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from snugllm.spec.errors import BadInputError
from snugllm.text.conversation import TEXT_KINDS, text_of

logger = logging.getLogger(__name__)

_NAMES = {
    **dict.fromkeys(("image", "image_url", "input_image"), "A picture"),
    **dict.fromkeys(("document", "file", "input_file"), "A document"),
    **dict.fromkeys(("audio_url", "input_audio", "video_url"), "A recording"),
}
# Claude Code joins a refused message to the next one, and drops the attachment only if the refusal has these words.
_ANTHROPICS_WORDS = {"image": "image", "document": "PDF"}


def with_notes(messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Put a note in the place of each attachment. One in the user's newest message is refused, as it is asked about."""
    question = _place_of_question(messages)
    noted = []
    for place, message in enumerate(messages):
        content = message.get("content") if isinstance(message, Mapping) else None
        if isinstance(content, list):
            if place == question:
                _refuse_attachments(content)
            message = {**message, "content": _noted_parts(content)}
        noted.append(message)
    return noted


def text_with_notes(content: Any) -> str:
    """Return the text of a string or a list of parts, with a note for each attachment."""
    return text_of(_noted_parts(content) if isinstance(content, list) else content)


def _noted_parts(parts: Sequence[Any]) -> list[Any]:
    return [{"type": "text", "text": _note_for(part["type"])} if _is_attachment(part) else part for part in parts]


def _note_for(kind: str) -> str:
    """Return what the model reads in the place of a part of this type."""
    return _note(_NAMES.get(kind, "An attachment"))


@cache  # Every later request has the same part, so each sort is logged once.
def _note(name: str) -> str:
    logger.warning("%s in a conversation was replaced by a note, since Snug reads only text. So will others be.", name)
    return f"[{name} was here. You cannot see it, because you read only text.]"


def _place_of_question(messages: Sequence[Any]) -> int | None:
    """Return the place of the message that the user has just written, if the conversation ends in one.

    Agents put reminders after it as system messages. They also pass a tool's picture as a user's message that follows
    the results, which is no question.
    """
    roles = [message.get("role") if isinstance(message, Mapping) else None for message in messages]
    turns = [place for place, role in enumerate(roles) if role not in ("system", "developer")]
    if not turns or roles[turns[-1]] != "user":
        return None
    follows_results = len(turns) > 1 and roles[turns[-2]] == "tool"
    return None if follows_results else turns[-1]


def _refuse_attachments(parts: list[Any]) -> None:
    for part in parts:
        if _is_attachment(part):
            kind = part["type"]
            raise BadInputError(
                f"Could not process {_ANTHROPICS_WORDS.get(kind, 'the attachment')}. Snug reads only text, and the "
                f"newest message has a part of type {kind!r:.80}. Ask again without it."
            )


def _is_attachment(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("type"), str) and part["type"] not in TEXT_KINDS
