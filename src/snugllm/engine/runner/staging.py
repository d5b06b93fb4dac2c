"""Staging writes a step into the host's copy of the program's inputs. The work does not grow with the context."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from snugllm.engine.runner.arrays import fill
from snugllm.model.inputs import Inputs
from snugllm.spec.limits import Limits
from snugllm.spec.step import NO_TOKEN, PAGE_SIZE, PENDING, Bucket, Span


class Staging:
    def __init__(self, buffer: Tensor, limits: Limits) -> None:
        self.tensors = Inputs.over(buffer, limits)
        self._inputs = Inputs.over(buffer.numpy(), limits)

    def write(self, spans: Sequence[Span], bucket: Bucket) -> Tensor:
        """Return the part of the buffer to copy. What the bucket has beyond the spans is padding."""
        self._write_spans(spans, bucket)
        self._write_tokens([] if bucket.drafts else spans, bucket)  # The device places a row with drafts.
        self._write_following(spans, bucket)
        inputs = self._inputs
        unused = len(inputs.new_pages) - inputs.new_starts[len(spans)]
        return self.tensors.buffer[: len(inputs.buffer) - unused]

    def _write_spans(self, spans: Sequence[Span], bucket: Bucket) -> None:
        inputs = self._inputs
        _fill_starts(inputs.query_starts[: bucket.rows + 1], [len(span.tokens) + bucket.drafts for span in spans])
        _fill_starts(inputs.page_starts[: bucket.rows + 1], [span.page_count for span in spans])
        _fill_starts(inputs.new_starts[: bucket.rows + 1], [len(span.pages) for span in spans])
        fill(inputs.lengths[: bucket.rows], [span.end for span in spans], 0)
        fill(inputs.slots[: bucket.rows], [span.slot for span in spans], 0)
        fill(inputs.snapshot_rows[: bucket.rows], [span.snapshot.index if span.snapshot else -1 for span in spans], -1)
        fill(
            inputs.snapshot_lengths[: bucket.rows], [span.snapshot.length if span.snapshot else 0 for span in spans], 0
        )
        fill(inputs.last_tokens[: bucket.rows], inputs.query_starts[1 : len(spans) + 1] - 1, 0)
        limits = [span.draft_limit if span.tokens[0] == PENDING else -1 for span in spans]
        fill(inputs.draft_limits[: bucket.rows], limits, -1)
        decodes = sum(len(span.tokens) == 1 for span in spans)
        fill(inputs.decode_lengths[: bucket.rows], inputs.lengths[:decodes], 0)
        inputs.decode_spans[:2] = 0, decodes
        inputs.prefill_spans[:2] = decodes, len(spans)
        new_pages = [page for span in spans for page in span.pages]
        inputs.new_pages[: len(new_pages)] = new_pages

    def _write_tokens(self, spans: Sequence[Span], bucket: Bucket) -> None:
        """Write what follows from the spans, which have been written."""
        inputs = self._inputs
        query_starts = inputs.query_starts[: len(spans) + 1]
        span_of = np.repeat(np.arange(len(spans)), np.diff(query_starts))
        positions = np.arange(len(span_of)) + inputs.lengths[span_of] - query_starts[span_of + 1]
        first_pages = np.array([span.first_page for span in spans], dtype=np.int64)
        pages = inputs.new_pages[inputs.new_starts[span_of] + positions // PAGE_SIZE - first_pages[span_of]]
        locations = pages * PAGE_SIZE + positions % PAGE_SIZE
        tokens = [token for span in spans for token in span.tokens]

        used = slice(bucket.tokens)
        fill(inputs.tokens[used], tokens, 0)
        fill(inputs.positions[used], positions, 0)
        fill(inputs.locations[used], locations, -1)
        fill(inputs.visible[used], positions + 1, 0)
        fill(inputs.in_use[used], np.ones_like(positions), 0)
        fill(inputs.first_pages[used], inputs.page_starts[span_of], 0)
        fill(inputs.token_spans[used], span_of, 0)

    def _write_following(self, spans: Sequence[Span], bucket: Bucket) -> None:
        inputs = self._inputs
        count = inputs.query_starts[len(spans)]
        if bucket.drafts:
            fill(inputs.following[: bucket.tokens], np.full(count, NO_TOKEN), 0)
        else:
            fill(inputs.following[: bucket.tokens], inputs.tokens[:count][1:], 0)
            inputs.following[inputs.last_tokens[: len(spans)]] = [span.next_token for span in spans]


def _fill_starts(target: np.ndarray, counts: Sequence[int]) -> None:
    """Write where each of some runs starts, if they lie end to end. Runs of padding are empty."""
    starts = np.cumsum([0, *counts])
    fill(target, starts, starts[-1])
