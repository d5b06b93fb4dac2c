"""A step's inputs, laid out in one buffer so that one copy takes them to the device."""

from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from torch import Tensor

from snugllm.kernels.sampling.draw import SampleSettings
from snugllm.spec.limits import Limits
from snugllm.spec.sizes import ceil_div, round_up
from snugllm.spec.step import PAGE_SIZE

Array = TypeVar("Array", Tensor, np.ndarray)


@dataclass(frozen=True)
class Inputs(Generic[Array]):
    """Views of one int32 buffer. The host fills its copy through numpy, and the device reads its own."""

    buffer: Array
    # By token.
    tokens: Array  # ~slot stands for the token last sampled in that slot
    positions: Array
    locations: Array
    visible: Array
    first_pages: Array
    following: Array  # the prompt's next token where its score is wanted, or else -1
    # By span.
    query_starts: Array
    page_starts: Array
    lengths: Array
    last_tokens: Array  # index of the span's last token in the step
    slots: Array
    steering_rows: Array  # 0 for a span with no bias or mask
    settings: Array  # float32 bits: a row of SampleSettings' fields a span
    # Last, because only the part in use is copied.
    pages: Array

    @classmethod
    def over(cls, buffer: Array, limits: Limits) -> "Inputs[Array]":
        views, start = {}, 0
        for name, length in _lengths(limits).items():
            views[name] = buffer[start : start + length]
            start += length
        return cls(buffer, **views)


def inputs_length(limits: Limits) -> int:
    return sum(_lengths(limits).values())


def _lengths(limits: Limits) -> dict[str, int]:
    tokens, spans = limits.max_num_batched_tokens, limits.max_num_seqs
    lengths = {
        **dict.fromkeys(("tokens", "positions", "locations", "visible", "first_pages", "following"), tokens),
        **dict.fromkeys(("query_starts", "page_starts", "lengths", "last_tokens", "slots"), spans + 1),
        "steering_rows": spans,
        "settings": spans * len(SampleSettings._fields),
        "pages": spans * ceil_div(limits.max_model_len, PAGE_SIZE),  # A shared page is listed by each span.
    }
    # Kernels are compiled for pointers that are aligned to 16 bytes.
    return {name: round_up(length, 4) for name, length in lengths.items()}
