"""The host prepares the sampler's inputs here: settings, random numbers, logit biases, grammar masks and counts."""

import hashlib
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from snugllm.engine.runner.arrays import fill
from snugllm.kernels.sampling.sample import ONCE_IN_ANSWER, SampleWork
from snugllm.kernels.sampling.settings import SampleSettings
from snugllm.spec.sampling import MOST_BIASES
from snugllm.spec.step import History, Span, Step

_ALLOW_ALL = -1  # a word of a grammar mask, with every bit set
_request_settings = attrgetter(*SampleSettings._fields[:-1])  # all but the random number


Masks: TypeAlias = Mapping[int, Sequence[bytes]]
"""By request, these are the masks of its span's first sample, and of as many after its drafts as are known."""


class MaskAndBiasStaging:
    """This is the host's copy of the sampler's table of logit biases and grammar masks, and of each sample's row in it.

    Row 0 changes no logit, and serves every span that has neither. A sample whose mask is missing has the row -1.
    """

    def __init__(self, table: Tensor, rows: Tensor) -> None:
        self._table = table
        self._rows = rows
        tokens, biases, mask_words = np.split(table.numpy(), [MOST_BIASES, 2 * MOST_BIASES], axis=1)
        self._tokens = tokens
        self._biases = biases.view(np.float32)
        self._mask_words = mask_words
        self._mask_words[0] = _ALLOW_ALL
        self._written = 1

    def write(self, step: Step, masks: Masks) -> tuple[Tensor, Tensor]:
        """Return the parts of the table and of the rows that are to be copied to the device."""
        self._written = 1
        rows = []
        for span in step.spans:
            if span.samples and span.sampling.masked:
                own = [self._write_row(span, mask) for mask in masks.get(span.request_id, ())]
                rows += own + [-1] * (step.width - len(own))
            else:
                rows += [self._write_row(span, b"") if span.has_mask_or_bias else 0] * step.width
        self._rows.numpy()[: len(rows)] = rows
        return self._table[: self._written], self._rows[: len(rows)]

    def _write_row(self, span: Span, mask: bytes) -> int:
        row = self._written
        self._written += 1
        biases = span.sampling.logit_bias or {}
        fill(self._tokens[row], list(biases), 0)
        fill(self._biases[row], list(biases.values()), 0)
        self._mask_words[row] = np.frombuffer(mask, np.int32, count=self._mask_words.shape[1]) if mask else _ALLOW_ALL
        return row


def write_settings(step: Step, buffer: Tensor) -> Tensor:
    """Write a row of `SampleSettings` for each of a step's samples, and return those. Its spans must be located."""
    settings: list[float] = []
    for span in step.spans:
        sampling = span.sampling
        own = _request_settings(sampling)
        for position in range(span.end, span.end + step.width):
            settings += own
            settings.append(_uniform(sampling.seed, position) if sampling.temperature else 0.0)
    buffer.numpy().reshape(-1)[: len(settings)] = settings
    return buffer[: len(step.spans) * step.width]


def _uniform(seed: int, position: int) -> float:
    """Return a random number in [0, 1). It depends on nothing else, so no batch, preemption or draft can change it."""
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
