"""A program is one rank's model, with all the device state that steps read and write."""

from torch import Tensor

from snugllm.kernels.attention.paged import PageTable
from snugllm.kernels.collective import Group
from snugllm.kernels.operation import Run
from snugllm.kernels.sampling.score import Score
from snugllm.model.batch import Batch, OnHost
from snugllm.model.builder import Builder
from snugllm.model.decoder import BuiltBlock, ComputeBlock, Decoder
from snugllm.model.drafters.drafter import Drafter, StepFollower
from snugllm.model.experts.host import HostExperts
from snugllm.model.hints import Hints
from snugllm.model.host_buffers import HostBuffers
from snugllm.model.inputs import Inputs, inputs_length
from snugllm.model.ram_stores import RamStores
from snugllm.model.sampler import Sampler
from snugllm.model.slots import Slots
from snugllm.model.weights.sources import Parameter
from snugllm.spec.step import Bucket, StepShape

SCORED_AT_ONCE = 128
"""The logits of this many tokens of a prompt exist at one time."""


class Program:
    """A step is `propose` if it has drafts, `forward`, `finish`, the sampler's work, and `accept`.

    CUDA graphs can hold `propose`, `forward` and `accept`.
    """

    def __init__(self, builder: Builder, group: Group | None = None) -> None:
        arena = builder.arena
        limits = builder.limits
        model = builder.model

        self.decoder = Decoder(builder)
        self.drafter = model.drafter.build(builder, self.decoder.vocabulary) if model.drafter else StepFollower()
        self.drafter.tap(self.decoder.layers)
        offload = builder.shard.placement.offload
        self.host = HostExperts.of(arena, builder.banks, offload, limits, builder.weights.dtype, self.drafter.banks)
        self.group = group
        self.weights = builder.weights
        self.stores = builder.stores
        self.ram_stores = RamStores(arena, list(self.stores.values()), limits)
        self.banks = builder.banks
        self.hints = Hints.merged([*builder.hints, self.host.hints] if self.host else builder.hints)
        self.attention_backends = builder.attention_backends
        self.libraries = [library for each in builder.attention_backends for library in each.libraries]
        self._postludes = builder.postludes
        self._ranks = builder.shard.placement.ranks

        self.inputs = Inputs.over(builder.table(inputs_length(limits)), limits)
        self._table = PageTable(
            query_starts=self.inputs.query_starts,
            lengths=self.inputs.lengths,
            page_starts=self.inputs.page_starts,
            pages=builder.listed_pages,
            max_length=limits.max_model_len,
        )
        self.slots = Slots(builder)
        self.sampler = Sampler(builder, self.inputs)
        self.host_buffers = HostBuffers(arena, self.inputs, self.sampler, self.slots)

    @property
    def parameters(self) -> list[Parameter]:
        """These are the model's, and then its drafter's."""
        return [*self.weights.parameters, *self.drafter.parameters]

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

    def propose(self, batch: Batch) -> None:
        """Fill the drafts of a bucket that has any."""
        assert isinstance(self.drafter, Drafter)
        self.slots.list_pages(batch)
        self.drafter.propose(batch, self.slots, scratch=self.sampler.logits)

    def begin(self, batch: Batch) -> None:
        """Derive from the inputs all that the step's blocks share."""
        if not batch.bucket.drafts:
            self.slots.list_pages(batch)
        self.slots.place(batch)
        if self.host:
            self.host.begin(batch)

    def forward(self, batch: Batch, compute: ComputeBlock = BuiltBlock.compute) -> Tensor:
        """Fill the stores, and return each token's last hidden state. Without prompts, fill the logits too."""
        self.begin(batch)
        hidden = self.decoder(batch, compute)
        self.drafter.observe(hidden)
        if not batch.bucket.has_prompts:
            self.decoder.vocabulary.head(batch, hidden, into=self.sampler.logits[: batch.bucket.tokens])
        return hidden

    def finish(self, batch: Batch, shape: StepShape, hidden: Tensor) -> None:
        """With prompts, fill a row of logits for each span's last token, and the shape's rows of scores.

        Most such steps have far fewer spans than their bucket has rows, so this stays out of the graph.
        """
        if not batch.bucket.has_prompts:
            return
        # Chunks start at multiples of their size, so that their rows are aligned.
        first_scored = shape.scored.start // SCORED_AT_ONCE * SCORED_AT_ONCE
        for first in range(first_scored, shape.scored.stop, SCORED_AT_ONCE):
            self._score_prompt(batch, hidden, slice(first, min(first + SCORED_AT_ONCE, len(hidden))))
        last = hidden.index_select(0, batch.inputs.last_tokens[: shape.spans])
        self.decoder.vocabulary.head(batch, last, into=self.sampler.logits[: shape.spans])

    def accept(self, batch: Batch) -> None:
        """Take the samples, and bring the slots, their states and the drafter up to the last accepted token."""
        self.slots.accept(batch, self.sampler)
        if batch.bucket.drafts:
            for postlude in self._postludes:
                postlude(batch)
        self.drafter.follow(batch, self.slots)

    def rehearse(self, batch: Batch, compute: ComputeBlock = BuiltBlock.compute) -> None:
        """Do all that the bucket's graphs would hold."""
        if batch.bucket.drafts:
            self.propose(batch)
        self.forward(batch, compute)
        self.accept(batch)

    def _score_prompt(self, batch: Batch, hidden: Tensor, rows: slice) -> None:
        sampler = self.sampler
        logits = sampler.logits.new_empty(rows.stop - rows.start, sampler.logits.shape[1])
        self.decoder.vocabulary.head(batch, hidden[rows], into=logits)
        batch.run(Score(logits, batch.inputs.following[rows].clamp(min=0), sampler.scores[rows]))
