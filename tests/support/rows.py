"""The operations on decodes' rows, with random slots, drafts and samples."""

from functools import partial

import torch

from snugllm.kernels.rows.accept import OUTCOME_HEADER, AcceptRows
from snugllm.kernels.rows.keep import KeepLastAccepted
from snugllm.kernels.rows.lookup import LookUpDrafts, RecordTokens
from snugllm.kernels.rows.place import NO_DRAFT, WIDEST_ROW, PlaceRows, RowPlaces
from snugllm.spec.step import NO_TOKEN, UNSAMPLED
from tests.support.batches import ints

ROWS = 12  # of which the last two are padding


def draw(low, high, *shape):
    return torch.randint(low, high, shape, dtype=torch.int32)


def slots():
    return ints([*torch.randperm(ROWS).tolist()[:-2], 0, 0])


def padded(values, padding):
    values[-2:] = padding
    return values


def place_rows(dtype, width, **options):
    own = slots()
    lengths = draw(1, 40, ROWS)
    drafts = draw(0, 99, ROWS, WIDEST_ROW.value)
    drafts[torch.arange(WIDEST_ROW.value) >= draw(0, 2 * width, ROWS, 1)] = NO_DRAFT
    return PlaceRows(
        slots=own,
        draft_limits=padded(lengths[own] + draw(0, 2 * width, ROWS), -1),
        slot_lengths=lengths,
        last_sampled=draw(0, 99, ROWS),
        drafts=drafts,
        page_starts=ints(range(0, 5 * ROWS, 5)),
        pages=torch.randperm(5 * ROWS, dtype=torch.int32),
        width=width,
        into=RowPlaces(*(draw(0, 9, ROWS * width) for _ in RowPlaces._fields)),
        **options,
    )


def accept_rows(dtype, width, prompt=0):
    """With two tokens to choose from, drafts are often right. The last real span may be a `prompt` longer."""
    tokens = ROWS * width + prompt
    starts = ints(range(0, (ROWS + 1) * width, width))
    starts[-3:] = starts[-3] + prompt
    sampled = torch.randint(0, 2, (ROWS, width))
    sampled[0, 0] = NO_TOKEN
    sampled[1] = UNSAMPLED
    sampled[2, 1:] = UNSAMPLED
    in_use = torch.arange(width) < draw(1, 2 * width, ROWS, 1)
    return AcceptRows(
        sampled=sampled.flatten(),
        width=width,
        slots=slots(),
        query_starts=starts,
        lengths=padded(draw(20, 40, ROWS), 0),
        tokens=draw(0, 2, tokens),
        in_use=ints(in_use.flatten().tolist() + [1] * prompt),
        visible=draw(1, 9, tokens),
        following=draw(-1, 1, tokens),
        decode_lengths=draw(1, 9, ROWS),
        slot_lengths=draw(1, 9, ROWS),
        last_sampled=draw(1, 9, ROWS),
        seen=draw(0, 3, ROWS, 7),
        into=draw(0, 9, ROWS, OUTCOME_HEADER + width),
    )


def keep_last_accepted(dtype):
    own = slots()
    lengths = draw(1, 40, ROWS)
    return KeepLastAccepted(
        x=torch.randn(3 * ROWS, 1100, dtype=dtype),
        slots=own,
        query_starts=ints(range(0, 3 * ROWS + 1, 3)),
        lengths=padded(lengths[own] + draw(0, 3, ROWS), 0),
        slot_lengths=lengths,
        into=torch.randn(ROWS, 1100, dtype=dtype),
    )


def record_tokens(dtype):
    visible = torch.randperm(300, dtype=torch.int32) * draw(0, 2, 300)
    return RecordTokens(draw(0, 99, 300), visible, draw(0, ROWS - 2, 300), slots(), into=draw(0, 99, ROWS, 301))


def look_up_drafts(dtype, vocab, longest_history, **lengths):
    return LookUpDrafts(
        histories=draw(0, vocab, ROWS, longest_history),
        slots=slots(),
        draft_limits=padded(draw(0, 9, ROWS), -1),
        slot_lengths=draw(1, longest_history, ROWS),
        last_sampled=draw(0, vocab, ROWS),
        into=draw(0, 9, ROWS, WIDEST_ROW.value),
        **lengths,
    )


ROW_CASES = {
    "place-rows": partial(place_rows, width=6),
    "place-rows-widest-both-ways": partial(place_rows, width=16, is_causal=False),
    **{f"place-rows-shifted-{shift}": partial(place_rows, width=1, shift=shift) for shift in (-1, 0, 3)},
    "accept-rows": partial(accept_rows, width=3),
    "accept-rows-widest": partial(accept_rows, width=16),
    "accept-rows-prompt": partial(accept_rows, width=1, prompt=5),
    "keep-last-accepted": keep_last_accepted,
    "record-tokens": record_tokens,
    "look-up-drafts": partial(look_up_drafts, vocab=4, longest_history=12, shortest=2, longest=5),
    "look-up-drafts-far": partial(look_up_drafts, vocab=9, longest_history=5000, shortest=3, longest=4),
}
