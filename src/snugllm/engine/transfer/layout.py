"""Pages on the wire: by layer, then token, then head. So the two nodes may split the heads differently."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from snugllm.spec.handover import Pool, Slab

_WORDS = {dtype.itemsize: dtype for dtype in (torch.int8, torch.int16, torch.int32, torch.int64)}


class LayerCache(NamedTuple):
    words: Tensor  # [page, token (keys' and then values'), head, word]
    heads: range  # of the model's

    @classmethod
    def of(cls, cache: Tensor, heads: range) -> "LayerCache":
        """Whatever the cache's type, it is copied in the widest integers that a head holds."""
        word = _WORDS[math.gcd(cache.shape[-1] * cache.itemsize, max(_WORDS))]
        return cls(cache.view(len(cache), -1, len(heads), cache.shape[-1]).view(word), heads)

    @property
    def slab(self) -> Slab:
        return Slab(self.words.data_ptr(), self.heads.start, len(self.heads))


class Piece(NamedTuple):
    """Some pages of one of a peer's slabs. They are read whole, since a token's head is too small a block to read."""

    slab: Slab
    cache: LayerCache
    heads: range  # that are wanted of it
    pages: "slice[int, int]"  # of those that the pull lists

    @property
    def page_bytes(self) -> int:
        words, ours = self.cache
        return words.nbytes // len(words) // len(ours) * self.slab.heads

    @property
    def size(self) -> int:
        return (self.pages.stop - self.pages.start) * self.page_bytes

    def unpack(self, raw: Tensor, pages: Tensor) -> None:
        words, ours = self.cache
        theirs = raw.view(words.dtype).view(-1, words.shape[1], self.slab.heads, words.shape[3])
        wanted = theirs.narrow(2, self.heads.start - self.slab.first_head, len(self.heads))
        words.narrow(2, self.heads.start - ours.start, len(self.heads)).index_copy_(0, pages[self.pages], wanted)


def reads(
    caches: Sequence[LayerCache | None], pools: Sequence[Pool], pages: int, room: int
) -> Iterator[tuple[Pool, list[Piece]]]:
    """Each is from one pool, and fits in `room` bytes. A head that several pools have comes from the first."""
    by_pool: list[list[Piece]] = [[] for _ in pools]
    for layer, cache in enumerate(caches):
        if cache is not None:
            slabs = [pool.slabs[layer] for pool in pools]
            for index, heads in _holders(slabs, cache.heads):
                by_pool[index] += _split(Piece(slabs[index], cache, heads, slice(0, pages)), room)
    for pool, pieces in zip(pools, by_pool, strict=True):
        yield from ((pool, batch) for batch in _batches(pieces, room))


def _holders(slabs: Sequence[Slab], wanted: range) -> Iterator[tuple[int, range]]:
    def holder(head: int) -> int:
        return next(index for index, slab in enumerate(slabs) if 0 <= head - slab.first_head < slab.heads)

    for index, group in groupby(wanted, holder):
        heads = list(group)
        yield index, range(heads[0], heads[-1] + 1)


def _split(whole: Piece, room: int) -> list[Piece]:
    step, stop = room // whole.page_bytes, whole.pages.stop
    return [whole._replace(pages=slice(first, min(first + step, stop))) for first in range(0, stop, step)]


def _batches(pieces: Sequence[Piece], room: int) -> list[list[Piece]]:
    batches: list[list[Piece]] = []
    left = 0
    for piece in pieces:
        if piece.size > left:
            batches.append([])
            left = room
        batches[-1].append(piece)
        left -= piece.size
    return batches
