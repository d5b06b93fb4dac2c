"""This is FlashInfer's attention. The host plans each step, and every block runs that plan.

Workspace sizes follow its planners in `scheduler.cuh`, so Snug takes one release of it alone. Its kernels come in two
families: fa2, and fa3, which needs Hopper and never splits keys.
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
from snugllm.kernels.launch import Launcher
from snugllm.model.inputs import Inputs
from snugllm.model.libraries.library import Library, RaggedLibrary
from snugllm.spec.sizes import ALLOCATOR_UNIT, KIB, ceil_div, round_up
from snugllm.spec.step import PAGE_SIZE, SHORT_STEP, Bucket, StepShape, padded_sizes

NAME = "flashinfer"
RELEASE = "0.6.18"
_HEAD_DIMS = ((64, 64), (128, 128), (192, 128), (256, 256))  # of keys, and of values
_RANK = 512  # of the only latents that it takes
_ROPE = 64
_SPAN_TABLES = 5  # three of a paged plan, and two of a ragged one
_NO_FASTER = "it is no faster than Triton"
_NO_FP8 = "Snug gives it no fp8 cache to read"


def absence() -> str | None:
    """Say why it cannot be used here at all. Importing it takes seconds, so this does not."""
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


class _WholeHeads(Library):
    """These kernels take whole keys and values, and not latents."""

    name = NAME

    def obstacle(self) -> str | None:
        sizes = self.sizes
        if (sizes.key_dim, sizes.value_dim) not in _HEAD_DIMS:
            return f"it has no kernel for keys {sizes.key_dim} and values {sizes.value_dim} wide"
        return None

    @property
    def step_bytes(self) -> int:
        """A plan outside a graph copies its tables of spans to the device, before it frees the last plan's."""
        table = round_up(4 * (self.setting.limits.max_num_seqs + 1), ALLOCATOR_UNIT)
        return 2 * _SPAN_TABLES * table

    @property
    def _filling_tiles(self) -> int:
        """fa2 makes this many tiles of queries and keys to fill the GPU."""
        return 2 * self.setting.gpu.multiprocessors // self.sizes.kv_heads

    def _reserve(self, family: str, *, tokens: int, split_rows: int) -> None:
        """A plan covers up to `tokens`, and leaves partial results for up to `split_rows` of each head."""
        heads = self.sizes.heads
        spans = self.setting.limits.max_num_seqs
        self._family = family
        self._floats = self.setting.workspace(4 * heads * split_rows * (self.sizes.value_dim + 1) + KIB)
        self._schedule = self.setting.workspace(32 * heads * (ceil_div(tokens, 64) + spans) + 4 * tokens + 64 * KIB)

    def _reserve_for_prompts(self) -> None:
        tokens = self.setting.limits.max_num_batched_tokens
        if self.setting.gpu.is_whole_hopper:
            self._reserve("fa3", tokens=tokens, split_rows=0)
        else:
            self._reserve("fa2", tokens=tokens, split_rows=128 * self._filling_tiles)

    def _wrapper(self, kind: Any, **graph_buffers: Tensor) -> Any:
        wrapper = kind(self._floats, use_cuda_graph=bool(graph_buffers), backend=self._family, **graph_buffers)
        wrapper.reset_workspace_buffer(self._floats, self._schedule)
        return wrapper


class _Paged(_WholeHeads):
    def obstacle(self) -> str | None:
        if self.setting.cache_dtype != self.setting.dtype:
            return _NO_FP8
        return super().obstacle()

    def _plan(self, wrapper: Any, *, query_starts: Tensor, page_starts: Tensor, lengths: Tensor) -> None:
        wrapper.plan(
            qo_indptr=query_starts,
            paged_kv_indptr=page_starts,
            paged_kv_indices=self.setting.pages,
            paged_kv_last_page_len=(lengths - 1) % PAGE_SIZE + 1,
            num_qo_heads=self.sizes.heads,
            num_kv_heads=self.sizes.kv_heads,
            head_dim_qk=self.sizes.key_dim,
            page_size=PAGE_SIZE,
            causal=True,
            sm_scale=self.sizes.scale,
            q_data_type=self.setting.dtype,
        )

    def _try(self, wrapper: Any, tokens: int) -> None:
        sizes = self.sizes
        zeros = self.setting.zeros
        wrapper.run(zeros(tokens, sizes.heads, sizes.key_dim), zeros(1, 2, PAGE_SIZE, sizes.kv_heads, sizes.key_dim))


class PagedDecode(_Paged):
    """A graph fixes a wrapper's batch, so each size has its own."""

    def drawback(self) -> str:
        return _NO_FASTER

    def reserve(self) -> None:
        sizes = self.sizes
        spans = self.setting.limits.max_num_seqs
        group = sizes.heads // sizes.kv_heads
        tile_rows = min((rows for rows in (16, 64) if group <= rows), default=128)
        tiles = max(self._filling_tiles, ceil_div(spans * group, min(tile_rows, 64)) + spans)
        self._reserve("fa2", tokens=spans, split_rows=tiles * tile_rows)
        self._table = self.setting.workspace(3 * 4 * (spans + 1)).view(torch.int32).view(3, -1)
        self._wrappers: dict[int, Any] = {}

    def build(self) -> None:
        query_starts, page_starts, tails = self._table
        for size in padded_sizes(self.setting.limits.max_num_seqs):
            wrapper = self._wrapper(
                _flashinfer().BatchPrefillWithPagedKVCacheWrapper,
                qo_indptr_buf=query_starts[: size + 1],
                paged_kv_indptr_buf=page_starts[: size + 1],
                paged_kv_indices_buf=self.setting.pages,
                paged_kv_last_page_len_buf=tails[:size],
            )
            ones = [1] * size
            self._plan(wrapper, query_starts=_ints(*range(size + 1)), page_starts=_ints(0, *ones), lengths=_ints(*ones))
            self._try(wrapper, size)
            self._wrappers[size] = wrapper

    def prepare(self, inputs: Inputs[Tensor], shape: StepShape) -> None:
        if not shape.decodes:
            return
        size = self._size(shape.decodes)
        spans = _ints(*range(size + 1)).clamp_(max=shape.decodes)  # Those beyond have no query and no page.
        self._plan(
            self._wrappers[size],
            query_starts=spans,
            page_starts=inputs.page_starts[spans],
            lengths=inputs.lengths[spans[:-1]],
        )

    def run(self, operation: PagedAttention, out: Tensor, launcher: Launcher) -> None:
        tokens = operation.most_spans
        self._wrappers[self._size(tokens)].run(operation.queries[:tokens], operation.cache, out=out[:tokens])

    def _size(self, decodes: int) -> int:
        return min(size for size in self._wrappers if size >= decodes)


class PagedPrefill(_Paged):
    """fa3 is a sixth faster without pages, so prompts that have nothing cached are copied out of them."""

    takes_short_steps = True
    _ragged: "Ragged | None" = None
    _tokens = slice(0, 0)  # of the step, that the plan covers

    def reserve(self) -> None:
        self._reserve_for_prompts()
        if self._family == "fa3":
            self._ragged = Ragged(self.setting)
            self._ragged.reserve()

    def for_step(self, bucket: Bucket, shape: StepShape) -> Library:
        if self._ragged and bucket.tokens > SHORT_STEP and shape.is_all_ragged(self._ragged.multiple):
            return self._ragged
        return self

    def build(self) -> None:
        if self._ragged:
            self._ragged.build()
        self._planned = self._wrapper(_flashinfer().BatchPrefillWithPagedKVCacheWrapper)
        self._plan(self._planned, query_starts=_ints(0, 2), page_starts=_ints(0, 1), lengths=_ints(2))
        self._try(self._planned, 2)

    def prepare(self, inputs: Inputs[Tensor], shape: StepShape) -> None:
        starts = inputs.query_starts[shape.decodes : shape.spans + 1]
        self._tokens = slice(int(starts[0]), int(starts[-1]))
        if self._tokens.stop:  # Warm-up's steps are all padding.
            self._plan(
                self._planned,
                query_starts=starts - starts[0],
                page_starts=inputs.page_starts[shape.decodes : shape.spans + 1],
                lengths=inputs.lengths[shape.decodes : shape.spans],
            )

    def run(self, operation: PagedAttention, out: Tensor, launcher: Launcher) -> None:
        if self._tokens.stop:
            self._planned.run(operation.queries[self._tokens], operation.cache, out=out[self._tokens])


class Ragged(_WholeHeads, RaggedLibrary):
    takes_short_steps = True
    multiple = 1
    _tokens = slice(0, 0)  # of the step, that the plan covers

    def reserve(self) -> None:
        self._reserve_for_prompts()

    def build(self) -> None:
        sizes = self.sizes
        zeros = self.setting.zeros
        self._planned = self._wrapper(_flashinfer().BatchPrefillWithRaggedKVCacheWrapper)
        self._plan(_ints(0, 2))
        queries = zeros(2, sizes.heads, sizes.key_dim)
        self._planned.run(queries, zeros(2, sizes.kv_heads, sizes.key_dim), zeros(2, sizes.kv_heads, sizes.value_dim))

    def prepare(self, inputs: Inputs[Tensor], shape: StepShape) -> None:
        self._tokens = slice(shape.short_tokens, shape.tokens)
        if shape.long_spans:
            self._plan(_ints(0, *accumulate(new for _, new in shape.long_sizes)))

    def run(self, operation: RaggedAttention, out: Tensor, launcher: Launcher) -> None:
        tokens = self._tokens
        self._planned.run(
            operation.queries[tokens],
            operation.keys[tokens],
            operation.values[tokens],
            out=out[tokens],
            lse=operation.lse[tokens],
            return_lse=True,
        )

    def _plan(self, starts: Tensor) -> None:
        self._planned.plan(
            qo_indptr=starts,
            kv_indptr=starts,
            num_qo_heads=self.sizes.heads,
            num_kv_heads=self.sizes.kv_heads,
            head_dim_qk=self.sizes.key_dim,
            head_dim_vo=self.sizes.value_dim,
            causal=True,
            sm_scale=self.sizes.scale,
            q_data_type=self.setting.dtype,
        )


class Absorbed(Library):
    """It takes a step's first MOST_TOKENS short tokens, each as a request. Its launch is the same for any count."""

    name = NAME

    def obstacle(self) -> str | None:
        if self.sizes.latent != (_RANK, _ROPE):
            return f"it takes only latents of {_RANK} with rotary keys of {_ROPE}"
        return _NO_FP8 if self.setting.cache_dtype != self.setting.dtype else None

    def drawback(self) -> str | None:
        return None if self.sizes.heads > 32 else _NO_FASTER

    def reserve(self) -> None:
        rows = 2 * 64 * self.setting.gpu.multiprocessors
        self._floats = self.setting.workspace(rows * (2 * _RANK + 4) + KIB)

    def build(self) -> None:
        zeros = self.setting.zeros
        family = "fa3" if self.setting.gpu.is_whole_hopper else "fa2"
        self._planned = _flashinfer().mla.BatchMLAPagedAttentionWrapper(self._floats, backend=family)
        self._plan(first_pages=_ints(0), lengths=_ints(1))
        latents, rotary_keys = zeros(1, PAGE_SIZE, _RANK + _ROPE).split([_RANK, _ROPE], dim=2)
        self._planned.run(zeros(1, self.sizes.heads, _RANK), zeros(1, self.sizes.heads, _ROPE), latents, rotary_keys)

    def prepare(self, inputs: Inputs[Tensor], shape: StepShape) -> None:
        tokens = min(shape.short_tokens, MOST_TOKENS)
        if tokens:
            self._plan(first_pages=inputs.first_pages[:tokens], lengths=inputs.visible[:tokens])

    def run(self, operation: AbsorbedAttention, out: Tensor, launcher: Launcher) -> None:
        latents, rotary_keys = operation.cache.split([_RANK, _ROPE], dim=2)
        self._planned.run(operation.queries, operation.rotary, latents, rotary_keys, out=out)

    def _plan(self, *, first_pages: Tensor, lengths: Tensor) -> None:
        """It reads only where each request's pages start, so tokens may share theirs."""
        self._planned.plan(
            qo_indptr=_ints(*range(len(lengths) + 1)),
            kv_indptr=first_pages,
            kv_indices=self.setting.pages,
            kv_len_arr=lengths,
            num_heads=self.sizes.heads,
            head_dim_ckv=_RANK,
            head_dim_kpe=_ROPE,
            page_size=PAGE_SIZE,
            causal=False,
            sm_scale=self.sizes.scale,
            q_data_type=self.setting.dtype,
            kv_data_type=self.setting.dtype,
        )
