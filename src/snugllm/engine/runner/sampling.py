"""The host prepares the sampler's inputs here: settings, random numbers, logit biases, grammar masks and counts."""

import hashlib
from collections.abc import Mapping, Sequence
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from snugllm.engine.runner.arrays import fill
from snugllm.kernels.sampling.sample import ONCE_IN_ANSWER, SampleWork
from snugllm.kernels.sampling.settings import SampleSettings
from snugllm.spec.sampling import MOST_BIASES
from snugllm.spec.step import History, Span

_ALLOW_ALL = -1  # a word of a grammar mask, with every bit set
_request_settings = attrgetter(*SampleSettings._fields[:-1])  # all but the random number


class MaskAndBiasStaging:
    """This is the host's copy of the sampler's table of logit biases and grammar masks.

    Row 0 changes no logit, and serves every span that has neither. Each of the other spans gets the next row.
    """

    def __init__(self, buffer: Tensor) -> None:
        self._buffer = buffer
        tokens, biases, mask_words = np.split(buffer.numpy(), [MOST_BIASES, 2 * MOST_BIASES], axis=1)
        self._tokens = tokens
        self._biases = biases.view(np.float32)
        self._mask_words = mask_words
        self._mask_words[0] = _ALLOW_ALL

    def write(self, spans: Sequence[Span], masks: Mapping[int, bytes]) -> Tensor:
        """Fill in a step's rows, and return those to copy to the device. `masks` has the grammar masks by request."""
        spans_with_rows = [span for span in spans if span.has_mask_or_bias]
        for row, span in enumerate(spans_with_rows, start=1):
            biases = span.sampling.logit_bias or {}
            fill(self._tokens[row], list(biases), 0)
            fill(self._biases[row], list(biases.values()), 0)
            mask = masks.get(span.request_id)
            if mask:
                self._mask_words[row] = np.frombuffer(mask, np.int32, count=self._mask_words.shape[1])
            else:
                self._mask_words[row] = _ALLOW_ALL
        return self._buffer[: 1 + len(spans_with_rows)]


def sample_settings(span: Span) -> tuple[float, ...]:
    """Return a span's row of `SampleSettings`."""
    return (*_request_settings(span.sampling), _uniform(seed=span.sampling.seed, position=span.end))


def _uniform(seed: int, position: int) -> float:
    """Return a random number in [0, 1). It depends on nothing else, so batching and preemption cannot change it."""
    digest = hashlib.blake2b(b"%d %d" % (seed, position), digest_size=3).digest()
    return int.from_bytes(digest) / 2**24


def sample_work(spans: Sequence[Span]) -> SampleWork:
    """Return the stages of the sampler that at least one of these spans needs."""
    samplings = [span.sampling for span in spans if span.samples]
    not_greedy = [sampling for sampling in samplings if sampling.temperature > 0]
    return SampleWork(
        penalise=any(sampling.penalised for sampling in samplings),
        randomise=bool(not_greedy),
        truncate=any(sampling.top_k > 0 or sampling.top_p < 1 for sampling in not_greedy),
        mask_and_bias=any(sampling.has_mask_or_bias for sampling in samplings),
    )


def seen_row(history: History, vocab_size: int) -> Tensor:
    """Return a request's row of `Sample.seen`: twice each token's count in the answer, plus 1 if the prompt has it."""
    answer_counts = np.bincount(np.array(history.output, dtype=np.int64), minlength=vocab_size)
    row = ONCE_IN_ANSWER * answer_counts.astype(np.int32)
    row[history.prompt] |= 1
    return torch.from_numpy(row)
