"""Gathering copies the cache's entries into plain tensors of the step's type, for kernels that read no pages."""

from dataclasses import dataclass
from typing import Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.fp8 import readable, widen
from snugllm.kernels.launch import Launch, Launcher, power_of_two
from snugllm.kernels.operation import Operation
from snugllm.spec.sizes import ceil_div
from snugllm.spec.step import PAGE_SIZE

_BLOCK_ELEMENTS = 4096  # of each part, that one program copies


@dataclass(frozen=True)
class EntryParts:
    """An entry is what the cache holds for one token. This says where its two parts lie in a page, in elements."""

    first_width: int
    second_width: int
    second_offset: int  # from the start of an entry's first part to that of its second
    entry_stride: int  # from one entry to the next

    @classmethod
    def key_and_value(cls, width: int) -> Self:
        """Describe a page that holds all of its keys and then all of its values, each `width` wide over all heads."""
        return cls(first_width=width, second_width=width, second_offset=PAGE_SIZE * width, entry_stride=width)

    @classmethod
    def latent_and_rotary_key(cls, rank: int, rope: int) -> Self:
        """Describe a page of MLA, in which each latent is followed by its rotary key."""
        return cls(first_width=rank, second_width=rope, second_offset=rank, entry_stride=rank + rope)


@dataclass
class GatherKv(Operation[tuple[Tensor, Tensor]]):
    """Return the first parts and the second parts of some of the cache's entries, each as [entries, width]."""

    cache: Tensor  # [pages, ...]
    places: Tensor  # int32: locations in the cache, where -1 reads any
    parts: EntryParts
    dtype: torch.dtype
    pages: range | None = None  # If given, `places` lists pages instead, and these of them are read whole.

    @property
    def _entries(self) -> int:
        if self.pages is None:
            return len(self.places)
        return len(self.pages) * PAGE_SIZE

    def output(self) -> tuple[Tensor, Tensor]:
        firsts = self.cache.new_empty(self._entries, self.parts.first_width, dtype=self.dtype)
        seconds = self.cache.new_empty(self._entries, self.parts.second_width, dtype=self.dtype)
        return firsts, seconds

    def reference(self, out: tuple[Tensor, Tensor]) -> None:
        firsts, seconds = out
        firsts.copy_(self._gather(offset=0, width=self.parts.first_width))
        seconds.copy_(self._gather(offset=self.parts.second_offset, width=self.parts.second_width))

    def _gather(self, offset: int, width: int) -> Tensor:
        part = self.cache.as_strided(
            size=(len(self.cache), PAGE_SIZE, width),
            stride=(self.cache.stride(0), self.parts.entry_stride, 1),
            storage_offset=self.cache.storage_offset() + offset,
        )
        if self.pages is None:
            locations = self.places.clamp(min=0)
            return part[locations // PAGE_SIZE, locations % PAGE_SIZE]
        pages = self.places[self.pages.start : self.pages.stop]
        return part[pages].flatten(0, 1)

    def reference_scratch(self) -> int:
        entry_bytes = (self.parts.first_width + self.parts.second_width) * self.cache.itemsize
        index_bytes = 32
        return self._entries * (entry_bytes + index_bytes)

    def triton(self, out: tuple[Tensor, Tensor], launcher: Launcher) -> None:
        firsts, seconds = out
        entries = self._entries
        block_dim = power_of_two(max(self.parts.first_width, self.parts.second_width))
        launcher(
            Launch(
                _gather_kv,
                grid=lambda tile: (ceil_div(entries, tile["BLOCK_ENTRIES"]),),
                args={
                    "firsts": firsts,
                    "seconds": seconds,
                    "cache": readable(self.cache, launcher.gpu),
                    "places": self.places,
                    "first_page": self.pages.start if self.pages else 0,
                    "entries": entries,
                },
                constants={
                    "FIRST_WIDTH": self.parts.first_width,
                    "SECOND_WIDTH": self.parts.second_width,
                    "PAGE_STRIDE": self.cache.stride(0),
                    "ENTRY_STRIDE": self.parts.entry_stride,
                    "PAGE_SIZE": PAGE_SIZE,
                    "SECOND_OFFSET": self.parts.second_offset,
                    "BY_PAGE": self.pages is not None,
                },
                tiles=[{"BLOCK_ENTRIES": max(1, _BLOCK_ELEMENTS // block_dim), "BLOCK_DIM": block_dim, "num_warps": 4}],
            )
        )


@triton.jit(do_not_specialize=["first_page", "entries"])
def _gather_kv(
    firsts: tl.tensor,
    seconds: tl.tensor,
    cache: tl.tensor,
    places: tl.tensor,
    first_page: int,
    entries: int,
    FIRST_WIDTH: tl.constexpr,
    SECOND_WIDTH: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    ENTRY_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    SECOND_OFFSET: tl.constexpr,
    BY_PAGE: tl.constexpr,
    BLOCK_ENTRIES: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
) -> None:
    """A program copies a block of entries. Past the end, it copies the last entry again."""
    entry = tl.program_id(0) * BLOCK_ENTRIES + tl.arange(0, BLOCK_ENTRIES)
    entry = tl.minimum(entry, entries - 1)[:, None]
    if BY_PAGE:
        page = tl.load(places + first_page + entry // PAGE_SIZE)
        offset = entry % PAGE_SIZE
    else:
        location = tl.maximum(tl.load(places + entry), 0)
        page = location // PAGE_SIZE
        offset = location % PAGE_SIZE

    dim = tl.arange(0, BLOCK_DIM)[None, :]
    source = cache + page.to(tl.int64) * PAGE_STRIDE + offset * ENTRY_STRIDE + dim
    first = tl.load(source, mask=dim < FIRST_WIDTH)
    second = tl.load(source + SECOND_OFFSET, mask=dim < SECOND_WIDTH)

    first_targets = firsts + entry.to(tl.int64) * FIRST_WIDTH + dim
    tl.store(first_targets, widen(first, firsts.dtype.element_ty), mask=dim < FIRST_WIDTH)
    second_targets = seconds + entry.to(tl.int64) * SECOND_WIDTH + dim
    tl.store(second_targets, widen(second, seconds.dtype.element_ty), mask=dim < SECOND_WIDTH)
