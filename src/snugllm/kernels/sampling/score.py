"""Scores are log-probabilities under the model's own distribution. torch computes them on every device."""

from dataclasses import dataclass

import torch
from torch import Tensor

from snugllm.kernels.backend import TORCH_ANYWHERE
from snugllm.kernels.operation import Operation
from snugllm.spec.sampling import MOST_LOGPROBS

SCORE_WIDTH = 2 * (1 + MOST_LOGPROBS)
"""A row of scores has two halves. The first has the target's log-probability, and then those of the likeliest tokens.
The second has the target's rank, and then the ids of those tokens."""

_CHUNK_ROWS = 64  # at once, which bounds the scratch
_BYTES_PER_LOGIT = 16


@dataclass
class Score(Operation[Tensor]):
    """Score each row's target token, and list the row's likeliest tokens."""

    logits: Tensor  # [rows, vocab] float32
    targets: Tensor  # [rows] tokens
    into: Tensor  # [rows, SCORE_WIDTH] float32, which holds any token's id exactly

    backends = (TORCH_ANYWHERE,)

    def output(self) -> Tensor:
        return self.into

    def reference(self, out: Tensor) -> None:
        count = min(MOST_LOGPROBS, self.logits.shape[1])
        for start in range(0, len(out), _CHUNK_ROWS):
            rows = slice(start, start + _CHUNK_ROWS)
            first_half, second_half = out[rows].chunk(2, dim=1)
            logprobs = self.logits[rows].log_softmax(-1)

            target_logprobs = first_half[:, :1]
            target_logprobs.copy_(logprobs.gather(1, self.targets[rows, None].long()))
            second_half[:, 0] = (logprobs > target_logprobs).sum(-1, dtype=torch.int32) + 1

            likeliest = slice(1, 1 + count)
            first_half[:, likeliest], second_half[:, likeliest] = logprobs.topk(count)

    def reference_scratch(self) -> int:
        return _BYTES_PER_LOGIT * self.logits[:_CHUNK_ROWS].numel() + 16 * self.into[:_CHUNK_ROWS].numel()
