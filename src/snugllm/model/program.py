"""A program is one rank's model, with all the device state that steps read and write."""

import torch
from torch import Tensor

from snugllm.kernels.attention.page_table import ListPages
from snugllm.kernels.attention.paged import PageTable
from snugllm.kernels.collective import Group
from snugllm.kernels.operation import Run
from snugllm.kernels.sampling.sample import ONCE_IN_ANSWER, Sample, SampleWork, mask_and_bias_width
from snugllm.kernels.sampling.score import SCORE_WIDTH, Score
from snugllm.kernels.sampling.settings import SampleSettings
from snugllm.model.batch import Batch, OnHost
from snugllm.model.builder import Builder
from snugllm.model.decoder import BuiltBlock, ComputeBlock, Decoder
from snugllm.model.experts.host import HostExperts
from snugllm.model.hints import Hints
from snugllm.model.host_buffers import HostBuffers
from snugllm.model.inputs import Inputs, inputs_length
from snugllm.spec.step import Bucket, StepShape

SCORED_AT_ONCE = 128
"""The logits of this many tokens of a prompt exist at one time."""


class Program:
    """A step is `forward`, which CUDA graphs can hold, then `finish` and `sample`, and `score` if asked."""

    def __init__(self, builder: Builder, group: Group | None = None) -> None:
        arena = builder.arena
        limits = builder.limits
        slots = limits.max_num_seqs
        vocab_size = builder.model.vocab_size

        self.decoder = Decoder(builder)
        self.host = HostExperts.of(arena, builder.banks, builder.shard.placement.offload, limits, builder.weights.dtype)
        self.group = group
        self.weights = builder.weights
        self.stores = builder.stores
        self.banks = builder.banks
        self.hints = Hints.merged([*builder.hints, self.host.hints] if self.host else builder.hints)
        self.attention_backends = builder.attention_backends
        self.libraries = [library for each in builder.attention_backends for library in each.libraries]
        self._preludes = builder.preludes
        self._ranks = builder.shard.placement.ranks

        self.inputs = Inputs.over(builder.table(inputs_length(limits)), limits)
        self._slot_pages = builder.table(slots, limits.request_pages)
        self._table = PageTable(
            query_starts=self.inputs.query_starts,
            lengths=self.inputs.lengths,
            page_starts=self.inputs.page_starts,
            pages=builder.listed_pages,
            max_length=limits.max_model_len,
        )
        self.last_sampled = builder.table(slots)
        self.logits = arena.take("logits", (slots, vocab_size), torch.float32).zero_()
        self.kept_logits = arena.take("logits", (slots, vocab_size), torch.float32)  # by slot
        self.seen = arena.take("penalties", (slots, vocab_size), torch.int32).zero_()
        # There is a row for each span with a bias or a mask, behind one that changes nothing.
        self.masks_and_biases = arena.take(
            "masks_and_biases", (1 + slots, mask_and_bias_width(vocab_size)), torch.int32
        ).zero_()
        # A row scores the token that follows one of a step's.
        self.scores = arena.take("logits", (limits.max_num_batched_tokens, SCORE_WIDTH), torch.float32).zero_()
        self.host_buffers = HostBuffers(
            arena, inputs=self.inputs.buffer, masks_and_biases=self.masks_and_biases, scores=self.scores, slots=slots
        )

    def prepare(self, host_inputs: Inputs[Tensor], bucket: Bucket, shape: StepShape) -> None:
        """Let libraries plan a step from the host's copy of its inputs. No graph can hold this."""
        for backends in self.attention_backends:
            backends.prepare(host_inputs, bucket, shape)

    def batch(self, run: Run, bucket: Bucket, on_host: OnHost) -> Batch:
        return Batch(
            run=run,
            bucket=bucket,
            on_host=on_host,
            inputs=self.inputs.of_bucket(bucket),
            table=self._table,
            ranks=self._ranks,
            group=self.group,
            host_experts=self.host,
        )

    def begin(self, batch: Batch) -> None:
        """Derive from the inputs all that the step's blocks share."""
        inputs = batch.inputs
        batch.run(
            ListPages(
                table=self._slot_pages,
                slots=inputs.slots,
                new_starts=inputs.new_starts,
                new_pages=inputs.new_pages,
                page_starts=inputs.page_starts,
                into=self._table.pages,
            )
        )
        for prelude in self._preludes:
            prelude(batch)
        if self.host:
            self.host.begin(batch)

    def forward(self, batch: Batch, compute: ComputeBlock = BuiltBlock.compute) -> Tensor:
        """Fill the stores, and return each token's last hidden state. Without prompts, fill `logits` too."""
        # Kernels that start early take the results of `begin` for inputs. The torch kernels below keep them apart.
        self.begin(batch)
        hidden = self.decoder(batch, self._tokens(batch), compute)
        if not batch.bucket.has_prompts:
            self.decoder.vocabulary.logits(batch, hidden, into=self.logits[: batch.bucket.rows])
        return hidden

    def finish(self, batch: Batch, shape: StepShape, hidden: Tensor) -> None:
        """With prompts, fill a row of `logits` for each span's last token, and the shape's rows of `scores`.

        Most such steps have far fewer spans than their bucket has rows, so this stays out of the graph.
        """
        if not batch.bucket.has_prompts:
            return
        # Chunks start at multiples of their size, so that their rows are aligned.
        first_scored = shape.scored.start // SCORED_AT_ONCE * SCORED_AT_ONCE
        for first in range(first_scored, shape.scored.stop, SCORED_AT_ONCE):
            self._score_prompt(batch, hidden, slice(first, min(first + SCORED_AT_ONCE, len(hidden))))
        last = hidden.index_select(0, batch.inputs.last_tokens[: shape.spans])
        self.decoder.vocabulary.logits(batch, last, into=self.logits[: shape.spans])

    def sample(self, run: Run, spans: int, work: SampleWork) -> Tensor:
        """Return the next token of each span. The device keeps them, for a step that is sent before they are read."""
        width = len(SampleSettings._fields)
        slots = self.inputs.slots[:spans]
        tokens = run(
            Sample(
                logits=self.logits[:spans],
                settings=self.inputs.settings[: spans * width].view(torch.float32).view(spans, width),
                work=work,
                slots=slots,
                seen=self.seen,
                mask_and_bias_rows=self.inputs.mask_and_bias_rows[:spans],
                masks_and_biases=self.masks_and_biases,
            )
        )
        self.last_sampled[slots] = tokens.int().clamp_(min=0)  # The next step must not look NO_TOKEN up.
        return tokens

    def keep_logits(self, row: int, slot: int) -> None:
        """Keep a row of `logits` through later steps, to be sampled when its grammar mask is ready."""
        self.kept_logits[slot].copy_(self.logits[row])

    def recall_logits(self, row: int, slot: int) -> None:
        self.logits[row].copy_(self.kept_logits[slot])

    def forget_sample(self, slot: int, token: Tensor) -> None:
        """Take a token that has just been sampled out of the counts that penalties read."""
        self.seen[slot][token] -= ONCE_IN_ANSWER

    def score(self, run: Run, sampled: Tensor) -> None:
        """Fill the row of `scores` for each span's last token. Inside a prompt, the prompt says what follows it."""
        last = self.inputs.last_tokens[: len(sampled)]
        following = self.inputs.following[last]
        targets = torch.where(following < 0, sampled.clamp(min=0), following)
        self.scores[last] = run(Score(self.logits[: len(sampled)], targets, self.scores[last]))

    def _tokens(self, batch: Batch) -> Tensor:
        """Return the step's tokens, with the last sample of its slot in place of each that was pending."""
        tokens = batch.inputs.tokens
        slots = (~tokens).clamp_(min=0)
        return torch.where(tokens < 0, self.last_sampled.index_select(0, slots), tokens)

    def _score_prompt(self, batch: Batch, hidden: Tensor, rows: slice) -> None:
        logits = self.logits.new_empty(rows.stop - rows.start, self.logits.shape[1])
        self.decoder.vocabulary.logits(batch, hidden[rows], into=logits)
        batch.run(Score(logits, batch.inputs.following[rows].clamp(min=0), self.scores[rows]))
