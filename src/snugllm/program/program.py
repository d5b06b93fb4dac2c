"""The model, with all the device state that steps read and write."""

import torch
from torch import Tensor

from snugllm.kernels.operation import Run
from snugllm.kernels.paged_attention import PageTable
from snugllm.kernels.sample import Sample, SampleSettings, SampleWork
from snugllm.layers.batch import Batch
from snugllm.memory.arena import Arena
from snugllm.memory.weights import Weights
from snugllm.models.decoder import Decoder
from snugllm.program.inputs import Inputs, inputs_length
from snugllm.spec.model import ModelSpec
from snugllm.spec.plan import Limits
from snugllm.spec.step import StepShape


class Program:
    """A step is `forward`, which a CUDA graph can hold, and then `sample`. Both read `inputs`."""

    def __init__(self, model: ModelSpec, limits: Limits, arena: Arena) -> None:
        self.weights = Weights(arena, model.dtype, model.quantisation)
        self.decoder = Decoder(self.weights, model, limits)
        buffer = arena.take("tables", (inputs_length(limits),), torch.int32).zero_()
        self.inputs = inputs = Inputs.over(buffer, limits)
        self._chunk_pages = limits.chunk_pages
        by_slot = (limits.max_num_seqs, model.vocab_size)
        self.logits = arena.take("logits", by_slot, torch.float32).zero_()
        self.seen = arena.take("penalties", by_slot, torch.int32).zero_()
        self._last_sampled = arena.take("tables", (limits.max_num_seqs,), torch.int32).zero_()
        self._table = PageTable(
            inputs.query_starts, inputs.lengths, inputs.page_starts, inputs.pages, limits.max_model_len
        )

    def forward(self, run: Run, shape: StepShape) -> None:
        """Fill the cache, and a row of `logits` for each span's last token."""
        inputs, used = self.inputs, slice(shape.tokens)
        tokens = inputs.tokens[used]
        tokens = torch.where(tokens < 0, self._last_sampled.index_select(0, (~tokens).clamp_(min=0)), tokens)
        places = (inputs.positions[used], inputs.locations[used], inputs.visible[used], inputs.first_pages[used])
        hidden = self.decoder(Batch(run, shape, *places, self._table, self._chunk_pages), tokens)
        if shape.prefills:
            hidden = hidden.index_select(0, inputs.last_tokens[: shape.spans])
        self.decoder.logits(run, hidden, into=self.logits[: shape.spans])

    def sample(self, run: Run, spans: int, work: SampleWork) -> Tensor:
        """The next token of each span. The device keeps them too, for a step that is sent before they are read."""
        width = len(SampleSettings._fields)
        settings = self.inputs.settings[: spans * width].view(torch.float32).view(spans, width)
        slots = self.inputs.slots[:spans]
        tokens = run(Sample(self.logits[:spans], SampleSettings(*settings.split(1, dim=1)), work, slots, self.seen))
        self._last_sampled[slots] = tokens.int()
        return tokens
