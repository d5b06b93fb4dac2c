"""What attention needs of a builder and of a step, for a page table that a test has drawn."""

from dataclasses import replace
from typing import NamedTuple

import torch

from snugllm.engine.runner.staging import Staging
from snugllm.engine.startup.probe import probe
from snugllm.kernels.backend import TRITON, Phase
from snugllm.model.batch import Batch, at_once
from snugllm.model.builder import Builder
from snugllm.model.inputs import Inputs, inputs_length
from snugllm.model.libraries.library import RaggedLibrary
from snugllm.model.memory.arena import Arena
from snugllm.spec.limits import Limits
from snugllm.spec.options import Options
from snugllm.spec.sampling import Sampling
from snugllm.spec.step import PAGE_SIZE, Span, Step
from tests.support.checkpoints import SMALL, spec_of
from tests.support.gpus import H100


class Libraries(NamedTuple):
    """This stands in for the planner's choice of backends."""

    gpu: callable
    choose: callable


NO_LIBRARIES = Libraries(gpu=lambda: None, choose=None)


def built(decode="triton", prefill="triton", hopper=False):
    """Choose these real libraries, on a GPU. They take short steps too."""

    def gpu():
        real = probe(Options()).gpu
        return real if hopper else replace(real, shared_memory=min(real.shared_memory, 101376))

    def choose(_case, backends, phase):
        name = decode if phase is Phase.DECODE else prefill
        return next(backend for backend in backends if backend.name == name)

    return Libraries(gpu, choose)


def ragged_by_reference(size):
    """Put the reference in a library's place, so that what Snug does around one is tested without a GPU."""

    class Reference(RaggedLibrary):
        name = "reference"
        multiple = size
        obstacle = None

        def build(self):
            pass

        def run(self, operation, out, launcher):
            out[operation.shape.short_tokens :] = torch.nan
            operation.lse[:] = torch.nan
            operation.reference(out)

    def choose(_case, backends, phase):
        return TRITON if phase is Phase.DECODE else Reference(backends[0].setting)

    return Libraries(lambda: H100, choose)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def builder_for(table, dtype, libraries, cache_dtype=None):
    """Return a builder whose limits hold the table's spans, and whose pool has a single page."""
    model = replace(
        spec_of(SMALL["llama"]),
        dtype=str(dtype).removeprefix("torch."),
        cache_dtype=str(cache_dtype or dtype).removeprefix("torch."),
    )
    spans = len(table.lengths)
    limits = Limits(table.max_length, spans, max(int(table.query_starts[-1]), spans), PAGE_SIZE)
    return Builder(model, limits, Arena(table.pages.device), gpu=libraries.gpu(), choose=libraries.choose)


def batch_of(run, builder, table):
    """Stage the table's spans as the engine would, for the blocks that the builder has built."""
    counts = table.query_starts.diff().tolist()
    page_starts = table.page_starts.tolist()
    spans = [
        Span(
            0,
            slot,
            length - new,
            [0] * new,
            table.pages[page_starts[slot] : page_starts[slot + 1]].tolist(),
            Sampling(),
            True,
        )
        for slot, (length, new) in enumerate(zip(table.lengths.tolist(), counts, strict=True))
    ]
    shape = Step(spans).shape
    bucket = shape.exact_bucket
    device = table.pages.device
    with torch.device("cpu"):
        for backends in builder.attention_backends:
            for library in backends.libraries:
                library.build()
        if device.type == "cuda":
            torch.cuda.synchronize()
        staging = Staging(torch.zeros(inputs_length(builder.limits), dtype=torch.int32), builder.limits)
        staging.write(spans, bucket)
        for backends in builder.attention_backends:
            backends.prepare(staging.tensors, bucket, shape)
    builder.listed_pages[: page_starts[-1]] = table.pages[: page_starts[-1]]
    inputs = Inputs.over(staging.tensors.buffer.to(device), builder.limits).of_bucket(bucket)
    batch = Batch(run, bucket, at_once(shape), inputs, table)
    for prelude in builder.preludes:
        prelude(batch)
    return batch
