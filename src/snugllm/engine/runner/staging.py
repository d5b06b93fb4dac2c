"""Staging writes a step into the host's copy of the program's inputs. The work does not grow with the context."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from snugllm.engine.runner.arrays import fill
from snugllm.engine.runner.sampling import sample_settings
from snugllm.model.inputs import Inputs
from snugllm.spec.limits import Limits
from snugllm.spec.step import PAGE_SIZE, PENDING, Bucket, Span


class Staging:
    def __init__(self, buffer: Tensor, limits: Limits) -> None:
        self.tensors = Inputs.over(buffer, limits)
        self._inputs = Inputs.over(buffer.numpy(), limits)

    def write(self, spans: Sequence[Span], bucket: Bucket) -> Tensor:
        """Return the part of the buffer to copy. What the bucket has beyond the spans is padding."""
        self._write_spans(spans, bucket)
        self._write_tokens(spans, bucket)
        self._write_samples(spans, bucket)
        inputs = self._inputs
        unused = len(inputs.new_pages) - inputs.new_starts[len(spans)]
        return self.tensors.buffer[: len(inputs.buffer) - unused]

    def _write_spans(self, spans: Sequence[Span], bucket: Bucket) -> None:
        inputs = self._inputs
        _fill_starts(inputs.query_starts[: bucket.rows + 1], [len(span.tokens) for span in spans])
        _fill_starts(inputs.page_starts[: bucket.rows + 1], [span.page_count for span in spans])
        _fill_starts(inputs.new_starts[: bucket.rows + 1], [len(span.pages) for span in spans])
        fill(inputs.lengths[: bucket.rows], [span.end for span in spans], 0)
        fill(inputs.slots[: bucket.rows], [span.slot for span in spans], 0)
        fill(inputs.snapshot_rows[: bucket.rows], [span.snapshot.index if span.snapshot else -1 for span in spans], -1)
        fill(
            inputs.snapshot_lengths[: bucket.rows], [span.snapshot.length if span.snapshot else 0 for span in spans], 0
        )
        decodes = sum(len(span.tokens) == 1 for span in spans)
        fill(inputs.decode_lengths[: bucket.rows], inputs.lengths[:decodes], 0)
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
        tokens = [~span.slot if token == PENDING else token for span in spans for token in span.tokens]

        used = slice(bucket.tokens)
        fill(inputs.tokens[used], tokens, 0)
        fill(inputs.positions[used], positions, 0)
        fill(inputs.locations[used], locations, -1)
        fill(inputs.visible[used], positions + 1, 0)
        fill(inputs.first_pages[used], inputs.page_starts[span_of], 0)
        fill(inputs.token_spans[used], span_of, 0)
        inputs.following[used] = -1
        for span, first in zip(spans, query_starts, strict=False):
            if span.following:
                inputs.following[first : first + len(span.following)] = span.following

    def _write_samples(self, spans: Sequence[Span], bucket: Bucket) -> None:
        """Write what only the sampler reads."""
        inputs = self._inputs
        fill(inputs.last_tokens[: bucket.rows], inputs.query_starts[1 : len(spans) + 1] - 1, 0)
        has_mask_or_bias = np.array([span.has_mask_or_bias for span in spans], dtype=np.int32)
        fill(inputs.mask_and_bias_rows[: bucket.rows], has_mask_or_bias * has_mask_or_bias.cumsum(), 0)
        settings = [setting for span in spans for setting in sample_settings(span)]
        inputs.settings.view(np.float32)[: len(settings)] = settings


def _fill_starts(target: np.ndarray, counts: Sequence[int]) -> None:
    """Write where each of some runs starts, if they lie end to end. Runs of padding are empty."""
    starts = np.cumsum([0, *counts])
    fill(target, starts, starts[-1])
