"""Writing a step into the host's copy of the program's inputs."""

import hashlib
from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from snugllm.kernels.sampling.sample import SampleWork, steering_width
from snugllm.model.inputs import Inputs, inputs_length
from snugllm.model.libraries.kernel import HostTable
from snugllm.spec.limits import Limits
from snugllm.spec.sampling import MOST_BIASES, Sampling
from snugllm.spec.step import PAGE_SIZE, PENDING, History, Span, StepShape

_NO_DECODE = Span(-1, 0, start=-1, tokens=[0], pages=[], sampling=Sampling(), samples=False)


class Staging:
    def __init__(self, limits: Limits, *, pinned: bool) -> None:
        self._tensor = torch.zeros(inputs_length(limits), dtype=torch.int32, pin_memory=pinned)
        self._inputs = Inputs.over(self._tensor.numpy(), limits)
        views = Inputs.over(self._tensor, limits)
        self.table = HostTable(*(getattr(views, name) for name in HostTable._fields))

    def write(self, spans: Sequence[Span], shape: StepShape) -> Tensor:
        """The part of the buffer to copy. What `shape` has beyond the spans is padding, which writes no cache."""
        decodes = sum(len(span.tokens) == 1 for span in spans)
        gap = shape.decodes - decodes if decodes < len(spans) else 0  # Prompts start where the shape's decodes end.
        ends, pages = self._write_tokens([*spans[:decodes], *[_NO_DECODE] * gap, *spans[decodes:]], shape)
        self._write_samples(spans, np.delete(ends, slice(decodes, decodes + gap)) - 1, shape)
        return self._tensor[: len(self._inputs.buffer) - len(self._inputs.pages) + pages]

    def _write_tokens(self, spans: Sequence[Span], shape: StepShape) -> tuple[np.ndarray, int]:
        """What the model reads. Gives where each span's tokens end, and the count of pages."""
        inputs = self._inputs
        counts = np.array([len(span.tokens) for span in spans], dtype=np.int64)
        starts = np.array([span.start for span in spans], dtype=np.int64)
        query_starts = np.cumsum([0, *counts])
        page_starts = np.cumsum([0, *(len(span.pages) for span in spans)])
        pages = np.fromiter(chain.from_iterable(span.pages for span in spans), np.int32, page_starts[-1])

        span_of = np.repeat(np.arange(len(spans)), counts)  # by token
        positions = np.arange(query_starts[-1]) + (starts - query_starts[:-1])[span_of]
        own_pages = pages[page_starts[span_of] + positions // PAGE_SIZE]
        locations = np.where(positions < 0, -1, own_pages * PAGE_SIZE + positions % PAGE_SIZE)
        tokens = [~span.slot if token == PENDING else token for span in spans for token in span.tokens]

        _fill(inputs.tokens[: shape.tokens], tokens, 0)
        _fill(inputs.positions[: shape.tokens], positions.clip(min=0), 0)
        _fill(inputs.locations[: shape.tokens], locations, -1)
        _fill(inputs.visible[: shape.tokens], positions + 1, 0)
        _fill(inputs.first_pages[: shape.tokens], page_starts[span_of], 0)
        inputs.following[: shape.tokens] = -1
        for span, first in zip(spans, query_starts, strict=False):
            if span.following:
                inputs.following[first : first + len(span.following)] = span.following
        _fill(inputs.query_starts[: shape.spans + 1], query_starts, query_starts[-1])
        _fill(inputs.page_starts[: shape.spans + 1], page_starts, page_starts[-1])
        _fill(inputs.lengths[: shape.spans], starts + counts, 0)
        inputs.pages[: len(pages)] = pages
        return query_starts[1:], len(pages)

    def _write_samples(self, spans: Sequence[Span], last_tokens: np.ndarray, shape: StepShape) -> None:
        """What the sampler reads, whose rows have no gap."""
        inputs = self._inputs
        _fill(inputs.last_tokens[: shape.spans], last_tokens, 0)
        _fill(inputs.slots[: shape.spans], [span.slot for span in spans], 0)
        steered = np.array([span.steered for span in spans], dtype=np.int32)
        _fill(inputs.steering_rows[: shape.spans], steered * steered.cumsum(), 0)
        settings = [setting for span in spans for setting in _settings(span)]
        inputs.settings.view(np.float32)[: len(settings)] = settings


class SteeringStaging:
    """The host's copy of `Program.steering`."""

    def __init__(self, limits: Limits, vocab_size: int, *, pinned: bool) -> None:
        shape = (1 + limits.max_num_seqs, steering_width(vocab_size))
        self._tensor = torch.zeros(shape, dtype=torch.int32, pin_memory=pinned)
        self._tokens, biases, self._words = np.split(self._tensor.numpy(), [MOST_BIASES, 2 * MOST_BIASES], axis=1)
        self._biases = biases.view(np.float32)
        self._words[0] = -1

    def write(self, spans: Sequence[Span], masks: Mapping[int, bytes]) -> Tensor:
        """The rows to copy. `masks` are by request."""
        steered = [span for span in spans if span.steered]
        for row, span in enumerate(steered, 1):
            biases, mask = span.sampling.logit_bias or {}, masks.get(span.request_id)
            _fill(self._tokens[row], list(biases), 0)
            _fill(self._biases[row], list(biases.values()), 0)
            self._words[row] = np.frombuffer(mask, np.int32, self._words.shape[1]) if mask else -1
        return self._tensor[: 1 + len(steered)]


def _fill(target: np.ndarray, values: np.ndarray | Sequence[float], padding: int) -> None:
    target[: len(values)] = values
    target[len(values) :] = padding


def _settings(span: Span) -> tuple[float, ...]:
    """In the order of SampleSettings."""
    s = span.sampling
    penalties = (s.repetition_penalty, s.presence_penalty, s.frequency_penalty)
    return (s.temperature, s.top_k, s.top_p, s.min_p, *penalties, _uniform(s.seed, span.end))


def _uniform(seed: int, position: int) -> float:
    """A draw that depends on nothing else, so batching, chunking and preemption cannot change it."""
    digest = hashlib.blake2b(b"%d %d" % (seed, position), digest_size=3).digest()
    return int.from_bytes(digest) / 2**24


def sample_work(spans: Sequence[Span]) -> SampleWork:
    wanted = [span.sampling for span in spans if span.samples]
    drawn = [sampling for sampling in wanted if sampling.temperature > 0]
    return SampleWork(
        penalise=any(sampling.penalised for sampling in wanted),
        draw=bool(drawn),
        truncate=any(sampling.top_k > 0 or sampling.top_p < 1 for sampling in drawn),
        steer=any(sampling.steered for sampling in wanted),
    )


def seen_row(history: History, vocab_size: int) -> Tensor:
    """A row of `Sample.seen`."""
    row = 2 * np.bincount(np.array(history.output, dtype=np.int64), minlength=vocab_size).astype(np.int32)
    row[history.prompt] |= 1
    return torch.from_numpy(row)
