"""One rank's model, with all the device state that steps read and write."""

import torch
from torch import Tensor

from snugllm.kernels.attention.page_table import ListPages
from snugllm.kernels.attention.paged import PageTable
from snugllm.kernels.operation import Run
from snugllm.kernels.sampling.draw import SampleSettings
from snugllm.kernels.sampling.sample import Sample, SampleWork, steering_width
from snugllm.kernels.sampling.score import SCORE_WIDTH, Score
from snugllm.model.blocks.batch import Batch
from snugllm.model.decoder import Decoder
from snugllm.model.experts.host import HostExperts
from snugllm.model.host_buffers import HostBuffers
from snugllm.model.inputs import Inputs, inputs_length
from snugllm.model.libraries.chosen import LibraryKernels
from snugllm.model.libraries.kernel import Setting
from snugllm.model.memory.arena import Arena
from snugllm.model.stores import HeldStore, Store
from snugllm.model.weights.parameters import Weights
from snugllm.spec.limits import Limits
from snugllm.spec.model import ModelSpec
from snugllm.spec.placement import UNSHARDED, Cut, Shard
from snugllm.spec.step import StepShape

SCORED_AT_ONCE = 128
"""Tokens of a prompt whose logits exist at one time."""


class Program:
    """A step is `forward`, which a CUDA graph can hold, then `sample`, and `score` if asked. All read `inputs`."""

    def __init__(self, model: ModelSpec, limits: Limits, arena: Arena, shard: Shard = UNSHARDED) -> None:
        self.weights = Weights(arena, model.dtype, model.quantisation, shard)
        self.decoder = Decoder(self.weights, model, limits)
        self.host = None
        banks = [(moe.resident, moe.hosted) for moe in self.decoder.mixtures if moe.hosted]
        if banks and (offload := shard.placement.offload):
            top_k = self.decoder.mixtures[0].spec.router.top_k
            self.host = HostExperts(arena, banks, offload, limits, top_k, self.weights.dtype)
        buffer = arena.take("tables", (inputs_length(limits),), torch.int32).zero_()
        self.inputs = inputs = Inputs.over(buffer, limits)
        spec = shard.attention(model.layers[0].attention)
        self._page_table = arena.take("tables", (limits.max_num_seqs, limits.request_pages), torch.int32).zero_()
        pages = arena.take("tables", (self._page_table.numel(),), torch.int32).zero_()
        self.stores = {
            f"model.layers.{index}": HeldStore(
                Store(
                    "token",
                    tuple(layer.attention.cache.shape[1:]),
                    layer.attention.cache.dtype,
                    shard.heads(each.attention).kv if hasattr(each.attention, "kv_heads") else Cut.of(1),
                ),
                layer.attention.cache,
            )
            for index, (layer, each) in enumerate(zip(self.decoder.layers, model.layers, strict=True))
            if layer.attention
        }
        setting = Setting(arena, model, spec, limits, pages)
        self.libraries = LibraryKernels.of(setting) if spec.heads else LibraryKernels()
        if arena.device.type != "meta":
            for kernel in self.libraries.kernels:
                kernel.build()
        self._chunk_pages = -(-limits.max_num_batched_tokens // 16)
        by_slot = (limits.max_num_seqs, model.vocab_size)
        self.logits = arena.take("logits", by_slot, torch.float32).zero_()
        self.seen = arena.take("penalties", by_slot, torch.int32).zero_()
        # A row for each span with a bias or a mask, behind one that changes nothing.
        steering = (1 + limits.max_num_seqs, steering_width(model.vocab_size))
        self.steering = arena.take("masks_and_biases", steering, torch.int32).zero_()
        # Of the token that follows each of a step's.
        self.scores = arena.take("logits", (limits.max_num_batched_tokens, SCORE_WIDTH), torch.float32).zero_()
        self.last_sampled = arena.take("tables", (limits.max_num_seqs,), torch.int32).zero_()
        self._table = PageTable(inputs.query_starts, inputs.lengths, inputs.page_starts, pages, limits.max_model_len)
        self.host_buffers = HostBuffers(
            arena, inputs=buffer, steering=self.steering, scores=self.scores, slots=limits.max_num_seqs
        )

    def forward(self, run: Run, shape: StepShape) -> None:
        """Fill the cache, a row of `logits` for each span's last token, and the shape's rows of `scores`."""
        inputs, used = self.inputs, slice(shape.tokens)
        if self.host:
            self.host.begin(shape)
        starts = slice(shape.spans + 1)
        run(
            ListPages(
                self._page_table,
                inputs.span_slots[: shape.spans],
                inputs.new_starts[starts],
                inputs.new_pages,
                inputs.page_starts[starts],
                self._table.pages,
            )
        )
        tokens = inputs.tokens[used]
        tokens = torch.where(tokens < 0, self.last_sampled.index_select(0, (~tokens).clamp_(min=0)), tokens)
        places = (inputs.positions[used], inputs.locations[used], inputs.visible[used], inputs.first_pages[used])
        batch = Batch(run, shape, *places, self._table, self._chunk_pages, self.host, self.libraries)
        hidden = self.decoder(batch, tokens)
        # Chunks start at multiples of their size, so that their rows are aligned.
        for first in range(shape.scored.start // SCORED_AT_ONCE * SCORED_AT_ONCE, shape.scored.stop, SCORED_AT_ONCE):
            self._score_prompt(run, hidden, slice(first, min(first + SCORED_AT_ONCE, shape.tokens)))
        if shape.prefills:
            hidden = hidden.index_select(0, inputs.last_tokens[: shape.spans])
        self.decoder.vocabulary.logits(run, hidden, into=self.logits[: shape.spans])

    def sample(self, run: Run, spans: int, work: SampleWork) -> Tensor:
        """The next token of each span. The device keeps them too, for a step that is sent before they are read."""
        width = len(SampleSettings._fields)
        settings = self.inputs.settings[: spans * width].view(torch.float32).view(spans, width)
        slots, steering = self.inputs.slots[:spans], (self.inputs.steering_rows[:spans], self.steering)
        tokens = run(Sample(self.logits[:spans], settings, work, slots, self.seen, *steering))
        self.last_sampled[slots] = tokens.int().clamp_(min=0)  # The next step must not look NO_TOKEN up.
        return tokens

    def score(self, run: Run, sampled: Tensor) -> None:
        """Fill the row of `scores` for each span's last token. Inside a prompt, the prompt says what follows it."""
        last = self.inputs.last_tokens[: len(sampled)]
        following = self.inputs.following[last]
        targets, rows = torch.where(following < 0, sampled.clamp(min=0), following), self.scores[last]
        self.scores[last] = run(Score(self.logits[: len(sampled)], targets, rows))

    def _score_prompt(self, run: Run, hidden: Tensor, rows: slice) -> None:
        logits = self.logits.new_empty(rows.stop - rows.start, self.logits.shape[1])
        self.decoder.vocabulary.logits(run, hidden[rows], into=logits)
        run(Score(logits, self.inputs.following[rows].clamp(min=0), self.scores[rows]))
