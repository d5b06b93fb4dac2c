"""A step's inputs lie in one buffer, so that one copy takes them to the device."""

from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import numpy as np
from torch import Tensor

from snugllm.spec.limits import Limits
from snugllm.spec.sizes import ALIGNED_WORDS, round_up
from snugllm.spec.step import Bucket

Array = TypeVar("Array", Tensor, np.ndarray)

_BY_TOKEN = ("tokens", "positions", "locations", "visible", "in_use", "first_pages", "token_spans", "following")
_BY_SPAN = (
    "lengths",
    "decode_lengths",
    "last_tokens",
    "slots",
    "snapshot_rows",
    "snapshot_lengths",
    "draft_limits",
)
_STARTS = ("query_starts", "page_starts", "new_starts")  # Each has one more entry, where the last span ends.


@dataclass(frozen=True)
class Inputs(Generic[Array]):
    """These are views of one int32 buffer. The host fills its copy through numpy, and the device reads its own.

    The device completes the entries of a pending span. With drafts, such a span is a row of the bucket's width.
    """

    buffer: Array

    # These have an entry for each token.
    tokens: Array
    positions: Array
    locations: Array  # page * PAGE_SIZE + offset, or -1 for padding
    visible: Array  # how many keys it attends to; 0 for padding
    in_use: Array  # 1, or else 0 for padding and for a draft that is absent
    first_pages: Array  # where its span's pages start in the list of all spans' pages
    token_spans: Array
    following: Array  # the next token; -1 until it has been sampled

    # These have an entry for each span.
    query_starts: Array
    page_starts: Array
    new_starts: Array  # into `new_pages`
    lengths: Array  # 0 for padding
    decode_lengths: Array  # and 0 for prefills too; without the drafts that are absent or, later, rejected
    last_tokens: Array  # the index of the span's last token in the step
    slots: Array
    snapshot_rows: Array  # the snapshot that a prefill fills as it passes, or else -1
    snapshot_lengths: Array  # the request's length in that snapshot
    draft_limits: Array  # as a pending span has it, or else -1

    decode_spans: Array  # 0, and the number of decodes
    prefill_spans: Array  # the index of the first prefill, and the number of spans

    # This comes last, because only the part in use is copied.
    new_pages: Array

    @classmethod
    def over(cls, buffer: Array, limits: Limits) -> "Inputs[Array]":
        views = {}
        start = 0
        for name, length in _lengths(limits).items():
            views[name] = buffer[start : start + length]
            start += length
        return cls(buffer, **views)

    def of_bucket(self, bucket: Bucket) -> "Inputs[Array]":
        """Return the entries that a step in this bucket has. `new_pages` stays whole."""
        views = {name: getattr(self, name)[: bucket.tokens] for name in _BY_TOKEN}
        views |= {name: getattr(self, name)[: bucket.rows] for name in _BY_SPAN}
        views |= {name: getattr(self, name)[: bucket.rows + 1] for name in _STARTS}
        return replace(self, **views)


def inputs_length(limits: Limits) -> int:
    return sum(_lengths(limits).values())


def _lengths(limits: Limits) -> dict[str, int]:
    spans = limits.max_num_seqs
    lengths = dict.fromkeys(_BY_TOKEN, limits.max_num_batched_tokens)
    lengths |= dict.fromkeys(_BY_SPAN, spans)
    lengths |= dict.fromkeys(_STARTS, spans + 1)
    lengths["decode_spans"] = 2
    lengths["prefill_spans"] = 2
    lengths["new_pages"] = spans * limits.request_pages  # Each span may be the first of a request with a long hit.
    return {name: round_up(length, ALIGNED_WORDS) for name, length in lengths.items()}
