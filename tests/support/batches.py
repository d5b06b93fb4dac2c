"""What an attention layer knows of a step, for a page table that a test has drawn."""

from dataclasses import replace

import torch

from snugllm.model.blocks.batch import Batch
from snugllm.model.libraries.chosen import LibraryKernels
from snugllm.model.libraries.kernel import HostTable, RaggedKernel, Setting
from snugllm.model.memory.arena import Arena
from snugllm.spec.libraries import Libraries
from snugllm.spec.limits import Limits
from snugllm.spec.model import ModelSpec
from snugllm.spec.sampling import Sampling
from snugllm.spec.sizes import ceil_div
from snugllm.spec.step import PAGE_SIZE, Span, Step


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def batch_of(run, spec, dtype, table, libraries, chunk_pages=512):
    """`libraries` makes the library kernels from their setting."""
    counts, lengths = table.query_starts.diff(), table.lengths.tolist()
    sizes = [(length - new, new) for length, new in zip(lengths, counts.tolist(), strict=True)]
    spans = [Span(0, 0, old, range(new), range(ceil_div(old + new, PAGE_SIZE)), Sampling(), True) for old, new in sizes]
    shape, positions = Step(spans).shape, ints([cached + i for cached, new in sizes for i in range(new)])
    first_pages = table.page_starts[:-1].repeat_interleave(counts)
    locations = table.pages[first_pages + positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE

    name = str(dtype).removeprefix("torch.")
    model = ModelSpec("", name, name, 0, 0, table.max_length, 0, False, ())
    limits = Limits(table.max_length, len(spans), max(shape.tokens, len(spans)), sum(lengths))
    kernels = libraries(Setting(Arena(table.pages.device), model, spec, limits, pages := torch.zeros_like(table.pages)))
    pages.copy_(table.pages)
    places = (table.query_starts, table.page_starts, table.lengths, positions + 1, first_pages)
    with torch.device("cpu"):
        kernels.prepare(HostTable(*(each.cpu() for each in places)), shape)
    return Batch(run, shape, positions, locations, positions + 1, first_pages, table, chunk_pages, None, kernels)


def no_libraries(_setting):
    return LibraryKernels()


def built(**chosen):
    """The real libraries, on a GPU."""

    def make(setting):
        count = torch.cuda.get_device_properties().multi_processor_count
        model = replace(setting.model, libraries=Libraries(**chosen, short_steps=True, multiprocessors=count))
        with torch.device("cpu"):
            kernels = LibraryKernels.of(replace(setting, model=model))
            for kernel in kernels.kernels:
                kernel.build()
        torch.cuda.synchronize()
        return kernels

    return make


def squares_by_reference(size):
    """In a library's place, so that what Snug does around one is tested without a GPU."""

    class Squares(RaggedKernel):
        library, granule = "reference", size
        refusal = drawback = build = None

        def run(self, operation, out):
            out[operation.shape.short_tokens :], operation.lse[:] = torch.nan, torch.nan
            operation.reference(out)

    return lambda setting: LibraryKernels(prefill=Squares(setting), short_steps=True)
