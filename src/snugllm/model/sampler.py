"""The sampler has a row of logits for each token that a step samples, and all that it needs to choose among them."""

import torch
from torch import Tensor

from snugllm.kernels.operation import Run
from snugllm.kernels.sampling.sample import Sample, SampleWork, mask_and_bias_width
from snugllm.kernels.sampling.score import SCORE_WIDTH, Score
from snugllm.kernels.sampling.settings import SampleSettings
from snugllm.model.builder import Builder
from snugllm.model.inputs import Inputs
from snugllm.spec.step import Bucket


class Sampler:
    """A span has as many rows as its bucket is wide. The stages vary with the requests, so no graph holds them."""

    def __init__(self, builder: Builder, inputs: Inputs[Tensor]) -> None:
        arena = builder.arena
        limits = builder.limits
        slots = limits.max_num_seqs
        rows = limits.most_samples
        vocab_size = builder.model.vocab_size
        self._inputs = inputs
        self.logits = arena.take("logits", (rows, vocab_size), torch.float32).zero_()
        self.kept_logits = arena.take("logits", (slots, vocab_size), torch.float32)  # by slot
        self.seen = arena.take("penalties", (slots, vocab_size), torch.int32).zero_()
        self.settings = arena.take("tables", (rows, len(SampleSettings._fields)), torch.float32).zero_()
        self.mask_and_bias_rows = builder.table(rows)
        # There is a row for each sample with a bias or a mask, behind one that changes nothing.
        self.masks_and_biases = arena.take(
            "masks_and_biases", (1 + rows, mask_and_bias_width(vocab_size)), torch.int32
        ).zero_()
        self.sampled = arena.take("tables", (rows,), torch.int64).zero_()
        # A row scores the token that follows one of a step's.
        self.scores = arena.take("logits", (limits.max_num_batched_tokens, SCORE_WIDTH), torch.float32).zero_()

    def sample(self, run: Run, bucket: Bucket, spans: int, work: SampleWork) -> None:
        """Fill the rows of `sampled` for the step's first `spans`."""
        rows = spans * bucket.width
        run(
            Sample(
                logits=self.logits[:rows],
                settings=self.settings[:rows],
                work=work,
                slots=self._inputs.slots[:spans],
                seen=self.seen,
                mask_and_bias_rows=self.mask_and_bias_rows[:rows],
                masks_and_biases=self.masks_and_biases,
                into=self.sampled[:rows],
                drafts=self._inputs.tokens[:rows].view(spans, -1)[:, 1:] if bucket.drafts else None,
            )
        )

    def score(self, run: Run, bucket: Bucket, spans: int) -> None:
        """Fill the row of `scores` for each token that has logits. The step must have been accepted."""
        rows = spans * bucket.width
        tokens = self._inputs.last_tokens[:spans] if bucket.has_prompts else slice(rows)
        self.scores[tokens] = run(Score(self.logits[:rows], self._inputs.following[tokens], self.scores[tokens]))

    def keep_logits(self, row: int, slot: int) -> None:
        """Keep a row of `logits` through later steps, to be sampled when its grammar mask is ready."""
        self.kept_logits[slot].copy_(self.logits[row])

    def recall_logits(self, row: int, slot: int) -> None:
        self.logits[row].copy_(self.kept_logits[slot])
