"""Snug reads only text, so a picture or a document in a conversation becomes a note that tells the model so.

A client sends its whole history with each request. Refusing a part that stays there would end the conversation.
"""

import logging
from dataclasses import dataclass
from functools import cache

from snugllm.spec.errors import BadInputError

logger = logging.getLogger(__name__)

_NAMES = {
    **dict.fromkeys(("image", "image_url", "input_image"), "A picture"),
    **dict.fromkeys(("document", "file", "input_file"), "A document"),
    **dict.fromkeys(("audio_url", "input_audio", "video_url"), "A recording"),
}
# Claude Code joins a refused message to the next one, and drops the attachment only if the refusal has these words.
_ANTHROPICS_WORDS = {"image": "image", "document": "PDF"}


@dataclass(frozen=True)
class Attachment:
    """This is a part of a message that is not text."""

    kind: str  # the part's type, as the client named it

    def note(self) -> str:
        """Return what the model reads in its place."""
        return _note(_NAMES.get(self.kind, "An attachment"))

    def refusal(self) -> BadInputError:
        """Return the error for a question that is about it."""
        return BadInputError(
            f"Could not process {_ANTHROPICS_WORDS.get(self.kind, 'the attachment')}. Snug reads only text, and the "
            f"newest message has a part of type {self.kind!r:.80}. Ask again without it."
        )


@cache  # Every later request has the same part, so each sort is logged once.
def _note(name: str) -> str:
    logger.warning("%s in a conversation was replaced by a note, since Snug reads only text. So will others be.", name)
    return f"[{name} was here. You cannot see it, because you read only text.]"
