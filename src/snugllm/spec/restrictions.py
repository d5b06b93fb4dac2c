"""A job's restrictions say which tokens may not come next, whatever its grammar allows."""

from msgspec import Struct


class ThinkingBudget(Struct, frozen=True):
    """This says where an answer's reasoning begins and ends, and how it is closed once it has `tokens` tokens.

    Markers are looked for in the answer's bytes. A token among `spellings` counts as bytes that no text has.
    """

    tokens: int
    spellings: dict[int, bytes]
    lead: bytes  # what the prompt has written of the opener
    opener: bytes
    closers: list[bytes]
    closings: list[list[int]]  # The engine writes one of these. None is the beginning of another.
    last_opener: bytes | None = None  # Until this comes, reasoning may open again. Without it, only at the start.


class Restrictions(Struct, frozen=True):
    """Each set of tokens is a mask, with a bit for each token of the vocabulary."""

    allowed: bytes
    min_tokens: int = 0
    allowed_at_first: bytes = b""  # until the answer has `min_tokens`
    banned_after: dict[tuple[int, ...], list[int]] = {}  # by the tokens that the answer ends in
    is_always_masked: bool = False  # whether `allowed` or `banned_after` bans anything
    thinking: ThinkingBudget | None = None
