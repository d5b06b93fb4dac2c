"""The sampler chooses one token from each row of logits, without waiting for the host."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from snugllm.kernels.launch import Launcher
from snugllm.kernels.operation import Operation
from snugllm.kernels.sampling.settings import SampleSettings
from snugllm.kernels.sampling.sort_free import sample_tokens
from snugllm.spec.sampling import MOST_BIASES
from snugllm.spec.sizes import ceil_div
from snugllm.spec.step import NO_TOKEN, UNSAMPLED

ONCE_IN_ANSWER = 2  # in `Sample.seen`

_CHUNK_ROWS = 64  # at once, which bounds the scratch
_BYTES_PER_LOGIT = 56  # at the peak, inside the sort
_WEIGHT_UNIT = 2**40  # Weights become integers so that their running sums are exact, in any order.


class SampleWork(NamedTuple):
    """These are the stages that some row needs. A stage changes nothing in the rows that do not need it."""

    penalise: bool = True  # repetition, presence and frequency penalties
    randomise: bool = True  # sampling at a temperature above 0; without it, every row is greedy
    truncate: bool = True  # top-k and top-p
    mask_and_bias: bool = True  # grammar masks and logit biases


def mask_and_bias_width(vocab_size: int) -> int:
    """Return the number of int32 in a row that holds one request's logit biases and grammar mask.

    The row has MOST_BIASES tokens, then their biases as float32, and then a bit for each token that may come next.
    """
    return 2 * MOST_BIASES + ceil_div(vocab_size, 32)


@dataclass
class Sample(Operation[Tensor]):
    """Apply logit bias, grammar mask, penalties, temperature, top-k, top-p and min-p, in that order, and sample.

    Tokens that tie at a threshold are all kept. A row gives NO_TOKEN if it holds NaN, or if its largest logit is
    infinite. With drafts, each span has several rows, and a row's penalties count the drafts before it too.
    """

    logits: Tensor  # [rows, vocab] float32
    settings: Tensor  # [rows, SampleSettings' fields] float32
    work: SampleWork
    slots: Tensor  # [spans] into `seen`
    seen: Tensor  # [slots, vocab] int32: twice a token's count in the answer, plus 1 if the prompt has it
    mask_and_bias_rows: Tensor  # [rows] into `masks_and_biases`; -1 makes a row UNSAMPLED
    masks_and_biases: Tensor  # [any, mask_and_bias_width] int32
    into: Tensor  # [rows] int64
    drafts: Tensor | None = None  # [spans, drafts], a view of the step's tokens

    def output(self) -> Tensor:
        return self.into

    def reference(self, out: Tensor) -> None:
        for rows in self._chunks():
            settings = SampleSettings.columns_of(self.settings[rows])
            _choose(out=out[rows], logits=self._adjusted_logits(rows), settings=settings, work=self.work)
        self._mark_unsampled(out)

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        for rows in self._chunks():
            sample_tokens(
                out=out[rows],
                logits=self._adjusted_logits(rows),
                settings=self.settings[rows],
                launcher=launcher,
                randomise=self.work.randomise,
                truncate=self.work.truncate,
            )
        self._mark_unsampled(out)

    def reference_scratch(self) -> int:
        rows, vocab = self.logits.shape
        mask_and_bias_bytes = 4 * self.masks_and_biases.shape[1] + 8 * MOST_BIASES
        row_bytes = _BYTES_PER_LOGIT * vocab + mask_and_bias_bytes
        return min(rows, _CHUNK_ROWS) * row_bytes + 64 * rows

    def _chunks(self) -> Iterator[slice]:
        for start in range(0, len(self.logits), _CHUNK_ROWS):
            yield slice(start, start + _CHUNK_ROWS)

    def _adjusted_logits(self, rows: slice) -> Tensor:
        """Apply biases, masks and penalties to a copy, since log-probabilities come from the model's own logits."""
        logits = self.logits[rows]
        if self.work.mask_and_bias:
            logits = _mask_and_bias(logits, table=self.masks_and_biases[self.mask_and_bias_rows[rows]])
        if self.work.penalise:
            settings = SampleSettings.columns_of(self.settings[rows])
            logits = _penalise(logits, seen=self._seen_before(rows), settings=settings)
        return logits

    def _seen_before(self, rows: slice) -> Tensor:
        if self.drafts is None:
            return self.seen[self.slots[rows]]
        drafts = self.drafts.shape[1]
        row = torch.arange(len(self.logits), device=self.logits.device)[rows]
        span = row // (1 + drafts)
        is_earlier = torch.arange(drafts, device=row.device) < row[:, None] % (1 + drafts)
        return self.seen[self.slots[span]].scatter_add_(1, self.drafts[span].long(), ONCE_IN_ANSWER * is_earlier.int())

    def _mark_unsampled(self, tokens: Tensor) -> None:
        if self.work.mask_and_bias:
            tokens.masked_fill_(self.mask_and_bias_rows < 0, UNSAMPLED)


def _mask_and_bias(logits: Tensor, table: Tensor) -> Tensor:
    tokens, biases, mask_words = table.tensor_split([MOST_BIASES, 2 * MOST_BIASES], dim=1)
    shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)
    mask_bytes = mask_words.view(torch.uint8)[:, :, None]
    is_forbidden = ((mask_bytes >> shifts) & 1).flatten(1)[:, : logits.shape[1]] == 0
    biased = logits.scatter_add(1, tokens.long(), biases.view(torch.float32))
    return biased.masked_fill_(is_forbidden, -torch.inf)


def _penalise(logits: Tensor, seen: Tensor, settings: SampleSettings) -> Tensor:
    repetition = torch.where(seen > 0, settings.repetition_penalty, 1.0)
    logits = torch.where(logits > 0, logits / repetition, logits * repetition)
    answer_counts = seen >> 1
    return logits - settings.frequency_penalty * answer_counts - settings.presence_penalty * (answer_counts > 0)


def _choose(out: Tensor, logits: Tensor, settings: SampleSettings, work: SampleWork) -> None:
    if work.randomise:
        out.copy_(_sample_by_sorting(logits, settings, truncate=work.truncate))
    else:
        out.copy_(logits.argmax(-1))
    out.masked_fill_(~logits.amax(-1).isfinite(), NO_TOKEN)


def _sample_by_sorting(logits: Tensor, settings: SampleSettings, *, truncate: bool) -> Tensor:
    """Sample a token from each row. A token's weight is its probability divided by that of the likeliest."""
    max_logit, likeliest = logits.max(-1, keepdim=True)
    is_greedy = settings.temperature == 0
    temperature = torch.where(is_greedy, 1.0, settings.temperature)
    weights = (logits - max_logit).div_(temperature).exp_().nan_to_num_(0.0)

    threshold = settings.min_p
    if truncate:
        threshold = torch.maximum(threshold, _top_k_top_p_threshold(weights, settings))
    weights.masked_fill_(weights < threshold, 0)

    running = _running_sums(weights)
    target = (running[:, -1:] * settings.uniform.double()).long()
    sampled = torch.searchsorted(running, target, right=True)
    return torch.where(is_greedy, likeliest, sampled).squeeze(1)


def _top_k_top_p_threshold(weights: Tensor, settings: SampleSettings) -> Tensor:
    """Return the least weight that survives top-k, and then top-p among the tokens that are left."""
    ranked = weights.sort(descending=True).values
    top_k = torch.where(settings.top_k > 0, settings.top_k, weights.shape[1]).long()
    ranked.masked_fill_(ranked < ranked.gather(1, top_k - 1), 0)

    running = _running_sums(ranked)
    total = running[:, -1:]
    target = (total * settings.top_p.double()).long().minimum(total)
    return ranked.gather(1, torch.searchsorted(running, target))


def _running_sums(weights: Tensor) -> Tensor:
    return (weights * _WEIGHT_UNIT).long().cumsum_(-1)
