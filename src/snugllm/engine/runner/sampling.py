"""What the host prepares for the sampler."""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from snugllm.engine.runner.arrays import fill
from snugllm.kernels.sampling.sample import SampleWork
from snugllm.spec.sampling import MOST_BIASES
from snugllm.spec.step import History, Span


class SteeringStaging:
    """The host's copy of `Program.steering`."""

    def __init__(self, buffer: Tensor) -> None:
        self._tensor = buffer
        self._tokens, biases, self._words = np.split(self._tensor.numpy(), [MOST_BIASES, 2 * MOST_BIASES], axis=1)
        self._biases = biases.view(np.float32)
        self._words[0] = -1

    def write(self, spans: Sequence[Span], masks: Mapping[int, bytes]) -> Tensor:
        """The rows to copy. `masks` are by request."""
        steered = [span for span in spans if span.steered]
        for row, span in enumerate(steered, 1):
            biases, mask = span.sampling.logit_bias or {}, masks.get(span.request_id)
            fill(self._tokens[row], list(biases), 0)
            fill(self._biases[row], list(biases.values()), 0)
            self._words[row] = np.frombuffer(mask, np.int32, self._words.shape[1]) if mask else -1
        return self._tensor[: 1 + len(steered)]


def sample_settings(span: Span) -> tuple[float, ...]:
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
