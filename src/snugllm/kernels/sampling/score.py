"""Log-probabilities of the model's own distribution, in torch on every device."""

from dataclasses import dataclass

import torch
from torch import Tensor

from snugllm.kernels.backend import TORCH_ANYWHERE
from snugllm.kernels.operation import Operation
from snugllm.spec.sampling import MOST_LOGPROBS

SCORE_WIDTH = 2 * (1 + MOST_LOGPROBS)
"""A row has the target's log-probability and the likeliest tokens', then the target's rank and those tokens."""

_ROWS = 64  # at once, which bounds the scratch
_BYTES_PER_LOGIT = 16


@dataclass
class Score(Operation[Tensor]):
    logits: Tensor  # [rows, vocab] float32
    targets: Tensor  # [rows] tokens
    into: Tensor  # [rows, SCORE_WIDTH] float32, which holds any token's id exactly

    backends = (TORCH_ANYWHERE,)

    def output(self) -> Tensor:
        return self.into

    def reference(self, out: Tensor) -> None:
        count = min(MOST_LOGPROBS, self.logits.shape[1])
        for logits, targets, rows in zip(*(x.split(_ROWS) for x in (self.logits, self.targets, out)), strict=True):
            values, tokens = rows.chunk(2, dim=1)
            logprobs = logits.log_softmax(-1)
            values[:, :1] = logprobs.gather(1, targets[:, None].long())
            tokens[:, 0] = (logprobs > values[:, :1]).sum(-1, dtype=torch.int32) + 1
            values[:, 1 : 1 + count], tokens[:, 1 : 1 + count] = logprobs.topk(count)

    def reference_scratch(self) -> int:
        return _BYTES_PER_LOGIT * self.logits[:_ROWS].numel() + 16 * self.into[:_ROWS].numel()
