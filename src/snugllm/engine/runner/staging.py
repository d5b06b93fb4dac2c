"""Staging writes a step into the host's copy of the program's inputs. The work does not grow with the context."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from snugllm.engine.runner.arrays import fill
from snugllm.engine.runner.sampling import sample_settings
from snugllm.model.inputs import Inputs
from snugllm.spec.limits import Limits
from snugllm.spec.sampling import Sampling
from snugllm.spec.step import PAGE_SIZE, PENDING, Span, StepShape

_PADDING = Span(request_id=-1, slot=0, start=-1, tokens=[0], pages=[], sampling=Sampling(), samples=False)


class Staging:
    def __init__(self, buffer: Tensor, limits: Limits) -> None:
        self.tensors = Inputs.over(buffer, limits)
        self._inputs = Inputs.over(buffer.numpy(), limits)

    def write(self, spans: Sequence[Span], shape: StepShape) -> Tensor:
        """Return the part of the buffer to copy. What `shape` has beyond the spans is padding, which writes nothing."""
        decodes = sum(len(span.tokens) == 1 for span in spans)
        gap = shape.decodes - decodes if decodes < len(spans) else 0  # Prompts start where the shape's decodes end.
        padded = [*spans[:decodes], *[_PADDING] * gap, *spans[decodes:]]
        self._write_spans(padded, shape)
        self._write_tokens(padded, shape)

        inputs = self._inputs
        ends = np.delete(inputs.query_starts[1 : len(padded) + 1], slice(decodes, decodes + gap))
        self._write_samples(spans, ends - 1, shape)
        unused = len(inputs.new_pages) - inputs.new_starts[len(padded)]
        return self.tensors.buffer[: len(inputs.buffer) - unused]

    def _write_spans(self, spans: Sequence[Span], shape: StepShape) -> None:
        inputs = self._inputs
        _fill_starts(inputs.query_starts[: shape.spans + 1], [len(span.tokens) for span in spans])
        _fill_starts(inputs.page_starts[: shape.spans + 1], [span.page_count for span in spans])
        _fill_starts(inputs.new_starts[: shape.spans + 1], [len(span.pages) for span in spans])
        fill(inputs.lengths[: shape.spans], [span.end for span in spans], 0)
        fill(inputs.span_slots[: shape.spans], [span.slot for span in spans], 0)
        new_pages = [page for span in spans for page in span.pages]
        inputs.new_pages[: len(new_pages)] = new_pages

    def _write_tokens(self, spans: Sequence[Span], shape: StepShape) -> None:
        """Write what follows from the spans, which have been written."""
        inputs = self._inputs
        query_starts = inputs.query_starts[: len(spans) + 1]
        span_of = np.repeat(np.arange(len(spans)), np.diff(query_starts))
        positions = np.arange(len(span_of)) + inputs.lengths[span_of] - query_starts[span_of + 1]
        first_pages = np.array([span.first_page for span in spans], dtype=np.int64)
        pages = inputs.new_pages[inputs.new_starts[span_of] + positions // PAGE_SIZE - first_pages[span_of]]
        locations = np.where(positions < 0, -1, pages * PAGE_SIZE + positions % PAGE_SIZE)
        tokens = [~span.slot if token == PENDING else token for span in spans for token in span.tokens]

        used = slice(shape.tokens)
        fill(inputs.tokens[used], tokens, 0)
        fill(inputs.positions[used], positions.clip(min=0), 0)
        fill(inputs.locations[used], locations, -1)
        fill(inputs.visible[used], positions + 1, 0)
        fill(inputs.first_pages[used], inputs.page_starts[span_of], 0)
        fill(inputs.token_spans[used], span_of, 0)
        inputs.following[used] = -1
        for span, first in zip(spans, query_starts, strict=False):
            if span.following:
                inputs.following[first : first + len(span.following)] = span.following

    def _write_samples(self, spans: Sequence[Span], last_tokens: np.ndarray, shape: StepShape) -> None:
        """Write what the sampler reads, whose rows have no gap."""
        inputs = self._inputs
        fill(inputs.last_tokens[: shape.spans], last_tokens, 0)
        fill(inputs.slots[: shape.spans], [span.slot for span in spans], 0)
        has_mask_or_bias = np.array([span.has_mask_or_bias for span in spans], dtype=np.int32)
        fill(inputs.mask_and_bias_rows[: shape.spans], has_mask_or_bias * has_mask_or_bias.cumsum(), 0)
        settings = [setting for span in spans for setting in sample_settings(span)]
        inputs.settings.view(np.float32)[: len(settings)] = settings


def _fill_starts(target: np.ndarray, counts: Sequence[int]) -> None:
    """Write where each of some runs starts, if they lie end to end. Runs of padding are empty."""
    starts = np.cumsum([0, *counts])
    fill(target, starts, starts[-1])
