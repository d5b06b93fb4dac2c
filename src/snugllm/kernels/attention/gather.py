"""Keys and values as plain tensors in the step's type, for products and kernels that read no pages."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels.fp8 import readable, widen
from snugllm.kernels.launch import Launch, Launcher, power_of_two
from snugllm.kernels.operation import Operation
from snugllm.spec.step import PAGE_SIZE


@dataclass
class GatherKv(Operation[tuple[Tensor, Tensor]]):
    """Gives two parts of each entry, as [entries, width]: its key and its value, or its latent and its rotary key."""

    cache: Tensor
    places: Tensor  # int32: locations in the cache, where -1 reads any
    first_width: int
    dtype: torch.dtype
    pages: range | None = None  # If given, `places` lists pages instead, and these of them are read whole.

    @property
    def _parts(self) -> tuple[Tensor, ...]:
        """Each is [pages, page_size, width]."""
        if self.cache.dim() == 3:
            return self.cache.tensor_split([self.first_width], dim=2)
        return self.cache.flatten(3).unbind(1)

    def output(self) -> tuple[Tensor, Tensor]:
        entries = len(self.places) if self.pages is None else len(self.pages) * PAGE_SIZE
        first, second = (part.new_empty(entries, part.shape[2], dtype=self.dtype) for part in self._parts)
        return first, second

    def reference(self, out: tuple[Tensor, Tensor]) -> None:
        for target, part in zip(out, self._parts, strict=True):
            if self.pages is None:
                places = self.places.clamp(min=0)
                target.copy_(part[places // PAGE_SIZE, places % PAGE_SIZE])
            else:
                target.copy_(part[self.places[self.pages.start : self.pages.stop]].flatten(0, 1))

    def reference_scratch(self) -> int:
        entries = len(self.places) if self.pages is None else len(self.pages) * PAGE_SIZE
        return entries * (self.first_width * self.cache.itemsize + 32 + self._parts[1].shape[2] * self.cache.itemsize)

    def triton(self, out: tuple[Tensor, Tensor], launcher: Launcher) -> None:
        (first, second), entries = self._parts, len(out[0])
        widths = {"FIRST": first.shape[2], "SECOND": second.shape[2]}
        strides = {"PAGE_STRIDE": first.stride(0), "ENTRY_STRIDE": first.stride(1), "PAGE_SIZE": PAGE_SIZE}
        apart = second.storage_offset() - first.storage_offset()
        block = power_of_two(max(widths.values()))
        launcher(
            Launch(
                _unpage,
                grid=lambda tile: (triton.cdiv(entries, tile["BLOCK_ENTRIES"]),),
                args=(
                    *out,
                    readable(self.cache, launcher.gpu),
                    self.places,
                    self.pages.start if self.pages else 0,
                    entries,
                ),
                constants={**widths, **strides, "APART": apart, "BY_PAGE": self.pages is not None},
                tiles=[{"BLOCK_ENTRIES": max(1, 4096 // block), "BLOCK": block, "num_warps": 4}],
            )
        )


@triton.jit(do_not_specialize=["first_page", "entries"])
def _unpage(
    firsts: tl.tensor,
    seconds: tl.tensor,
    cache: tl.tensor,
    places: tl.tensor,
    first_page: int,
    entries: int,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    ENTRY_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    APART: tl.constexpr,
    BY_PAGE: tl.constexpr,
    BLOCK_ENTRIES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    entry = tl.minimum(tl.program_id(0) * BLOCK_ENTRIES + tl.arange(0, BLOCK_ENTRIES), entries - 1)[:, None]
    if BY_PAGE:
        page, offset = tl.load(places + first_page + entry // PAGE_SIZE), entry % PAGE_SIZE
    else:
        location = tl.maximum(tl.load(places + entry), 0)
        page, offset = location // PAGE_SIZE, location % PAGE_SIZE
    dim = tl.arange(0, BLOCK)[None, :]
    source = cache + page.to(tl.int64) * PAGE_STRIDE + offset * ENTRY_STRIDE + dim
    first, second = tl.load(source, dim < FIRST), tl.load(source + APART, dim < SECOND)
    tl.store(firsts + entry.to(tl.int64) * FIRST + dim, widen(first, firsts.dtype.element_ty), dim < FIRST)
    tl.store(seconds + entry.to(tl.int64) * SECOND + dim, widen(second, seconds.dtype.element_ty), dim < SECOND)
