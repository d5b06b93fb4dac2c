"""Drawing one token from each row of logits, with no word to the host."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from snugllm.kernels.launch import Launcher
from snugllm.kernels.operation import Operation
from snugllm.kernels.sampling.draw import SampleSettings, draw_tokens
from snugllm.spec.sampling import MOST_BIASES
from snugllm.spec.sizes import ceil_div
from snugllm.spec.step import NO_TOKEN

_ROWS = 64  # at once, which bounds the scratch
_BYTES_PER_LOGIT = 56  # at the peak, inside the sort
_WEIGHT_UNIT = 2**40  # Weights are integers so that their running sums are exact, in any order.


class SampleWork(NamedTuple):
    """The stages that some row needs. A stage changes nothing in the rows that do not need it."""

    penalise: bool = True
    draw: bool = True
    truncate: bool = True
    steer: bool = True


def steering_width(vocab_size: int) -> int:
    """A row of int32 has MOST_BIASES tokens, their biases as float32, and then a bit for each token that may come."""
    return 2 * MOST_BIASES + ceil_div(vocab_size, 32)


@dataclass
class Sample(Operation[Tensor]):
    """Bias, mask, penalties, temperature, top-k, top-p and min-p, in that order. Tokens that tie at a cut stay.

    A row gives NO_TOKEN if it holds NaN, or if its largest logit is infinite.
    """

    logits: Tensor  # [rows, vocab] float32
    settings: Tensor  # [rows, SampleSettings' fields] float32
    work: SampleWork
    slots: Tensor  # [rows] into `seen`
    seen: Tensor  # [slots, vocab] int32: twice a token's count in the answer, plus 1 if the prompt has it
    steering_rows: Tensor  # [rows] into `steering`
    steering: Tensor  # [any, steering_width] int32

    def output(self) -> Tensor:
        return self.logits.new_empty(len(self.logits), dtype=torch.int64)

    def reference(self, out: Tensor) -> None:
        self._by_chunk(out, partial(_choose, work=self.work))

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        self._by_chunk(out, partial(draw_tokens, launcher=launcher, draw=self.work.draw, cut=self.work.truncate))

    def _by_chunk(self, out: Tensor, choose: Callable[[Tensor, Tensor, Tensor], None]) -> None:
        """`choose` takes some rows of `out`, of the adjusted logits and of `settings`."""
        for start in range(0, len(out), _ROWS):
            rows = slice(start, start + _ROWS)
            logits, settings = self.logits[rows], self.settings[rows]
            if self.work.steer:
                logits = _steer(logits, self.steering[self.steering_rows[rows]])
            if self.work.penalise:
                logits = _penalise(logits, self.seen[self.slots[rows]], SampleSettings(*settings.split(1, dim=1)))
            choose(out[rows], logits, settings)
        if self.work.penalise:
            self.seen[self.slots, out] += 2

    def reference_scratch(self) -> int:
        steering = min(_ROWS, len(self.logits)) * (4 * self.steering.shape[1] + 8 * MOST_BIASES)
        return _BYTES_PER_LOGIT * self.logits[:_ROWS].numel() + steering + 64 * len(self.logits)


def _steer(logits: Tensor, steering: Tensor) -> Tensor:
    """Into a copy, because scores are of the model's own logits."""
    tokens, biases, words = steering.tensor_split([MOST_BIASES, 2 * MOST_BIASES], dim=1)
    places = torch.arange(8, dtype=torch.uint8, device=logits.device)
    forbidden = (words.view(torch.uint8)[:, :, None] >> places & 1).flatten(1)[:, : logits.shape[1]] == 0
    return logits.scatter_add(1, tokens.long(), biases.view(torch.float32)).masked_fill_(forbidden, -torch.inf)


def _penalise(logits: Tensor, seen: Tensor, settings: SampleSettings) -> Tensor:
    repetition = torch.where(seen > 0, settings.repetition_penalty, 1.0)
    logits = torch.where(logits > 0, logits / repetition, logits * repetition)
    counts = seen >> 1
    return logits - settings.frequency_penalty * counts - settings.presence_penalty * (counts > 0)


def _choose(out: Tensor, logits: Tensor, settings: Tensor, work: SampleWork) -> None:
    columns = SampleSettings(*settings.split(1, dim=1))
    out.copy_(_draw(logits, columns, work.truncate) if work.draw else logits.argmax(-1))
    out.masked_fill_(~logits.amax(-1).isfinite(), NO_TOKEN)


def _draw(logits: Tensor, settings: SampleSettings, truncate: bool) -> Tensor:
    peak, likeliest = logits.max(-1, keepdim=True)
    greedy = settings.temperature == 0
    # Probabilities relative to the likeliest token's.
    odds = (logits - peak).div_(torch.where(greedy, 1.0, settings.temperature)).exp_().nan_to_num_(0.0)
    least = torch.maximum(settings.min_p, _cut(odds, settings)) if truncate else settings.min_p
    running = _running_weights(odds.masked_fill_(odds < least, 0))
    target = (running[:, -1:] * settings.uniform.double()).long()
    drawn = torch.searchsorted(running, target, right=True)
    return torch.where(greedy, likeliest, drawn).squeeze(1)


def _cut(odds: Tensor, settings: SampleSettings) -> Tensor:
    """The least odds that survive top-k, and then top-p among those."""
    ranked = odds.sort(descending=True).values
    kept = torch.where(settings.top_k > 0, settings.top_k, odds.shape[1]).long()
    running = _running_weights(ranked.masked_fill_(ranked < ranked.gather(1, kept - 1), 0))
    target = (running[:, -1:] * settings.top_p.double()).long().minimum(running[:, -1:])
    return ranked.gather(1, torch.searchsorted(running, target))


def _running_weights(odds: Tensor) -> Tensor:
    return (odds * _WEIGHT_UNIT).long().cumsum_(-1)
