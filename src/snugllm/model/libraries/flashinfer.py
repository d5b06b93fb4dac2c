"""FlashInfer's attention. The host plans each step, and every layer runs that plan.

Workspace sizes follow its planners in `scheduler.cuh`, so Snug takes one release of it alone.
"""

import os
import sysconfig
from functools import cache
from importlib import import_module, metadata
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from snugllm.kernels.attention.absorbed import AbsorbedAttention
from snugllm.kernels.attention.paged import PagedAttention
from snugllm.kernels.attention.ragged import RaggedAttention
from snugllm.kernels.attention.splits import MOST_TOKENS
from snugllm.model.libraries.kernel import HeadSizes, HostTable, Kernel, RaggedKernel, Setting
from snugllm.spec.graphs import padded_sizes
from snugllm.spec.machine import Gpu
from snugllm.spec.model import LatentSpec, ModelSpec
from snugllm.spec.sizes import KIB, ceil_div
from snugllm.spec.step import PAGE_SIZE, SHORT_STEP, StepShape

RELEASE = "0.6.18"
_HEAD_DIMS = ((64, 64), (128, 128), (192, 128), (256, 256))  # of keys, and of values
_LATENT = (512, 64)
_NO_FASTER = "it is no faster than Triton"


def absence() -> str | None:
    """Why it cannot be used here at all. Importing it takes seconds, so this does not."""
    try:
        version = metadata.version("flashinfer-python")
    except metadata.PackageNotFoundError:
        return "it is not installed; Snug's extra `flashinfer` brings it"
    if not f"{version}.".startswith(f"{RELEASE}."):
        return f"{version} is installed, and Snug takes {RELEASE}, which its extra `flashinfer` brings"
    return None


@cache
def _flashinfer() -> Any:
    # It looks for ninja on the path, which lacks a virtual environment that was not activated.
    os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    return import_module("flashinfer")


def _ints(*values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cpu")


def _cache_refusal(model: ModelSpec) -> str | None:
    return None if model.cache_dtype == model.dtype else "Snug gives it no fp8 cache to read"


class _Prefill(Kernel):
    """The kernels for whole heads. The family fa3 needs Hopper, and never splits keys."""

    library = "flashinfer"

    def __init__(self, setting: Setting, family: str, tokens: int, split_rows: int) -> None:
        """A plan covers up to `tokens`, and leaves partial results for up to `split_rows` of each head."""
        super().__init__(setting)
        heads, spans = self.sizes.heads, setting.limits.max_num_seqs
        self._family = family
        self._floats = setting.workspace(4 * heads * split_rows * (self.sizes.value_dim + 1) + KIB)
        self._schedule = setting.workspace(32 * heads * (ceil_div(tokens, 64) + spans) + 4 * tokens + 64 * KIB)
        self._common = {"causal": True, "sm_scale": setting.spec.scale, "q_data_type": setting.dtype}

    @classmethod
    def refusal(cls, model: ModelSpec, spec: Any, gpu: Gpu) -> str | None:
        key_dim, value_dim = widths = HeadSizes.of(spec)[2:]
        return None if widths in _HEAD_DIMS else f"it has no kernel for keys {key_dim} and values {value_dim} wide"

    def _wrapper(self, kind: Any, **graph_buffers: Tensor) -> Any:
        wrapper = kind(self._floats, use_cuda_graph=bool(graph_buffers), backend=self._family, **graph_buffers)
        wrapper.reset_workspace_buffer(self._floats, self._schedule)
        return wrapper


class _Paged(_Prefill):
    @classmethod
    def refusal(cls, model: ModelSpec, spec: Any, gpu: Gpu) -> str | None:
        return _cache_refusal(model) or super().refusal(model, spec, gpu)

    def _plan(self, wrapper: Any, query_starts: Tensor, page_starts: Tensor, lengths: Tensor) -> None:
        table = (query_starts, page_starts, self.setting.pages, (lengths - 1) % PAGE_SIZE + 1)
        wrapper.plan(*table, *self.sizes[:3], PAGE_SIZE, **self._common)

    def _try(self, wrapper: Any, tokens: int) -> None:
        zeros, spec = self.setting.zeros, self.setting.spec
        wrapper.run(zeros(tokens, spec.heads, self.sizes.key_dim), zeros(1, *spec.page_shape(PAGE_SIZE)))


def _splits(setting: Setting) -> int:
    """The tiles of queries and keys that fa2 makes to fill the GPU."""
    return 2 * setting.model.libraries.multiprocessors // HeadSizes.of(setting.spec).kv_heads


class PagedDecode(_Paged):
    """A graph fixes a wrapper's batch, so each size has its own."""

    def __init__(self, setting: Setting) -> None:
        (heads, kv_heads, *_), spans = HeadSizes.of(setting.spec), setting.limits.max_num_seqs
        rows = next((rows for rows in (16, 64) if heads // kv_heads <= rows), 128)
        tiles = max(_splits(setting), ceil_div(spans * heads // kv_heads, min(rows, 64)) + spans)
        super().__init__(setting, "fa2", spans, tiles * rows)
        self._table = setting.workspace(3 * 4 * (spans + 1)).view(torch.int32).view(3, -1)
        self._wrappers: dict[int, Any] = {}

    @classmethod
    def drawback(cls, spec: Any) -> str | None:
        return _NO_FASTER

    def build(self) -> None:
        query_starts, page_starts, tails = self._table
        for size in padded_sizes(self.setting.limits.max_num_seqs):
            wrapper = self._wrappers[size] = self._wrapper(
                _flashinfer().BatchPrefillWithPagedKVCacheWrapper,
                qo_indptr_buf=query_starts[: size + 1],
                paged_kv_indptr_buf=page_starts[: size + 1],
                paged_kv_indices_buf=self.setting.pages,
                paged_kv_last_page_len_buf=tails[:size],
            )
            self._plan(wrapper, _ints(*range(size + 1)), _ints(0, *[1] * size), _ints(*[1] * size))
            self._try(wrapper, size)

    def prepare(self, table: HostTable, shape: StepShape) -> None:
        if shape.decodes:
            size = self._size(shape.decodes)
            span = _ints(*range(size + 1)).clamp_(max=shape.decodes)  # Those beyond have no query and no page.
            self._plan(self._wrappers[size], span, table.page_starts[span], table.lengths[span[:-1]])

    def run(self, operation: PagedAttention, out: Tensor) -> None:
        tokens = len(operation.spans)
        self._wrappers[self._size(tokens)].run(operation.queries[:tokens], operation.cache, out=out[:tokens])

    def _size(self, decodes: int) -> int:
        return next(size for size in self._wrappers if size >= decodes)


class _Prompts(_Prefill):
    def __init__(self, setting: Setting) -> None:
        family, rows = ("fa3", 0) if setting.model.libraries.hopper else ("fa2", 128 * _splits(setting))
        super().__init__(setting, family, setting.limits.max_num_batched_tokens, rows)
        self._planned: Any = None
        self._tokens = slice(0, 0)  # of the step, that the plan covers

    @classmethod
    def drawback(cls, spec: Any) -> None:
        return None


class PagedPrefill(_Prompts, _Paged):
    """fa3 is a sixth faster without pages, so prompts that have nothing cached are copied out of them."""

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._unpaged = Squares(setting) if self._family == "fa3" else None

    def for_step(self, shape: StepShape) -> Kernel:
        return self._unpaged if self._unpaged and shape.tokens > SHORT_STEP and shape.is_all_ragged(1) else self

    def build(self) -> None:
        if self._unpaged:
            self._unpaged.build()
        self._planned = self._wrapper(_flashinfer().BatchPrefillWithPagedKVCacheWrapper)
        self._plan(self._planned, _ints(0, 2), _ints(0, 1), _ints(2))
        self._try(self._planned, 2)

    def prepare(self, table: HostTable, shape: StepShape) -> None:
        spans = slice(shape.decodes, shape.spans + 1)
        starts = table.query_starts[spans]
        self._tokens = slice(int(starts[0]), int(starts[-1]))
        if self._tokens.stop:  # Warm-up's steps are all padding.
            lengths = table.lengths[shape.decodes : shape.spans]
            self._plan(self._planned, starts - starts[0], table.page_starts[spans], lengths)

    def run(self, operation: PagedAttention, out: Tensor) -> None:
        if self._tokens.stop:
            self._planned.run(operation.queries[self._tokens], operation.cache, out=out[self._tokens])


class Squares(_Prompts, RaggedKernel):
    granule = 1

    def build(self) -> None:
        (heads, kv_heads, key_dim, value_dim), zeros = self.sizes, self.setting.zeros
        self._planned = self._wrapper(_flashinfer().BatchPrefillWithRaggedKVCacheWrapper)
        self._plan(_ints(0, 2))
        self._planned.run(zeros(2, heads, key_dim), zeros(2, kv_heads, key_dim), zeros(2, kv_heads, value_dim))

    def prepare(self, table: HostTable, shape: StepShape) -> None:
        self._tokens = slice(shape.short_tokens, shape.tokens)
        if shape.long_spans:
            self._plan(_ints(0, *accumulate(new for _, new in shape.long_sizes)))

    def run(self, operation: RaggedAttention, out: Tensor) -> None:
        inputs, lse = (each[self._tokens] for each in operation.inputs), operation.lse[self._tokens]
        self._planned.run(*inputs, out=out[self._tokens], lse=lse, return_lse=True)

    def _plan(self, starts: Tensor) -> None:
        self._planned.plan(starts, starts, *self.sizes, **self._common)


class Absorbed(Kernel):
    """For a step's first MOST_TOKENS short tokens, each as a request. Its launch is the same for any count of them."""

    library = "flashinfer"

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        rows = 2 * 64 * setting.model.libraries.multiprocessors
        self._floats = setting.workspace(rows * (2 * _LATENT[0] + 4) + KIB)
        self._planned: Any = None

    @classmethod
    def refusal(cls, model: ModelSpec, spec: LatentSpec, gpu: Gpu) -> str | None:
        if (spec.rank, spec.rope.width) != _LATENT:
            return "it takes only latents of {} with rotary keys of {}".format(*_LATENT)
        return _cache_refusal(model)

    @classmethod
    def drawback(cls, spec: LatentSpec) -> str | None:
        return None if spec.heads > 32 else _NO_FASTER

    def build(self) -> None:
        family, zeros = "fa3" if self.setting.model.libraries.hopper else "fa2", self.setting.zeros
        self._planned = _flashinfer().mla.BatchMLAPagedAttentionWrapper(self._floats, backend=family)
        self._plan(_ints(0), _ints(1))
        queries = (zeros(1, self.sizes.heads, width) for width in _LATENT)
        self._planned.run(*queries, *zeros(1, PAGE_SIZE, sum(_LATENT)).split(_LATENT, dim=2))

    def prepare(self, table: HostTable, shape: StepShape) -> None:
        if tokens := min(shape.short_tokens, MOST_TOKENS):
            self._plan(table.first_pages[:tokens], table.visible[:tokens])

    def run(self, operation: AbsorbedAttention, out: Tensor) -> None:
        self._planned.run(operation.queries, operation.rotary, *operation.cache.split(_LATENT, dim=2), out=out)

    def _plan(self, first_pages: Tensor, lengths: Tensor) -> None:
        """It reads only where each request's pages start, so tokens may share theirs."""
        setting, table = self.setting, (_ints(*range(len(lengths) + 1)), first_pages, self.setting.pages, lengths)
        sizes = (setting.spec.heads, *_LATENT, PAGE_SIZE)
        self._planned.plan(*table, *sizes, False, setting.spec.scale, setting.dtype, setting.dtype)
