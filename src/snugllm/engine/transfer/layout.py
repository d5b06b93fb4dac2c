"""Rows travel by store, then token, then head. So the two nodes may split the heads differently.

A row is a page of a store per token, or one request's part of a store per request.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Self

from torch import Tensor

from snugllm.kernels.words import widest_word
from snugllm.model.stores import HeldStore
from snugllm.spec.copies import Copy, InPages, InRamPages, Place
from snugllm.spec.handover import RankMemory, StoreAddress


class StoreRows(NamedTuple):
    """These are one store's rows on one rank, as integers."""

    words: Tensor  # [row, token, head, word]
    heads: range  # of the model's
    is_paged: bool

    @classmethod
    def of(cls, rows: Tensor, held: HeldStore) -> Self:
        """View a store's `rows` as the widest integers that a head holds, whatever their type."""
        heads = held.store.heads.own
        width = rows.shape[-1]
        word = widest_word(width * rows.itemsize)
        words = rows.view(len(rows), -1, len(heads), width).view(word)
        return cls(words, heads, is_paged=held.store.per == "token")

    @property
    def address(self) -> StoreAddress:
        return StoreAddress(address=self.words.data_ptr(), first_head=self.heads.start, heads=len(self.heads))


def source_rows(stores: Mapping[str, HeldStore]) -> dict[str, StoreRows]:
    """Return what a prefill node lets its peers read, which is its pages and its snapshots."""
    sources = {}
    for name, held in stores.items():
        rows = held.rows if held.store.per == "token" else held.snapshots
        if rows is not None:
            sources[name] = StoreRows.of(rows, held)
    return sources


def target_rows(stores: Mapping[str, HeldStore]) -> dict[str, StoreRows]:
    """Return what a decode node's pulls write, which is its pages and its slots."""
    return {name: StoreRows.of(held.rows, held) for name, held in stores.items()}


def rows_at(place: Place) -> list[int]:
    return place.indices if isinstance(place, InPages | InRamPages) else [place.index]


class Extent(NamedTuple):
    """An extent is some rows of one store on one of a peer's ranks.

    They are read whole, since a token's head is too small a block to read.
    """

    source: StoreAddress
    target: StoreRows
    heads: range  # that are wanted of it
    rows: range  # of those that the copy lists

    @property
    def row_bytes(self) -> int:
        _, tokens, _, words = self.target.words.shape
        return tokens * self.source.heads * words * self.target.words.itemsize

    @property
    def size(self) -> int:
        return len(self.rows) * self.row_bytes

    def unpack(self, raw: Tensor, target_indices: Tensor) -> None:
        """Copy the wanted heads from the bytes that were read into the rows that the copy lists."""
        words = self.target.words
        _, tokens, _, width = words.shape
        theirs = raw.view(words.dtype).view(len(self.rows), tokens, self.source.heads, width)
        wanted = theirs.narrow(dim=2, start=self.heads.start - self.source.first_head, length=len(self.heads))
        ours = words.narrow(dim=2, start=self.heads.start - self.target.heads.start, length=len(self.heads))
        ours.index_copy_(0, target_indices[self.rows.start : self.rows.stop], wanted)


def plan_reads(
    copy: Copy, targets: Mapping[str, StoreRows], memories: Sequence[RankMemory], room: int
) -> Iterator[tuple[RankMemory, list[Extent]]]:
    """Yield the reads of a copy. Each is from one of the peer's ranks, and fits in `room` bytes."""
    rows = range(len(rows_at(copy.source)))
    by_rank: list[list[Extent]] = [[] for _ in memories]
    for name, target in targets.items():
        if target.is_paged != isinstance(copy.target, InPages):
            continue
        for rank, heads in _find_heads(name, target.heads, memories).items():
            whole = Extent(source=memories[rank].stores[name], target=target, heads=heads, rows=rows)
            by_rank[rank] += _split(whole, room)
    for memory, extents in zip(memories, by_rank, strict=True):
        extents.sort(key=lambda extent: -extent.target.words.itemsize)  # Each then starts at a whole word.
        for batch in _batches(extents, room):
            yield memory, batch


def _find_heads(name: str, wanted: range, memories: Sequence[RankMemory]) -> dict[int, range]:
    """Return the heads to take from each rank. A head that several ranks have comes from the first."""
    lacking = set(wanted)
    found = {}
    for rank, memory in enumerate(memories):
        store = memory.stores.get(name)
        if store is None:
            continue
        heads = lacking.intersection(range(store.first_head, store.first_head + store.heads))
        if heads:
            found[rank] = range(min(heads), max(heads) + 1)
            lacking -= heads
    if lacking:
        raise LookupError(f"no rank of the peer has the heads {sorted(lacking)} of {name}")
    return found


def _split(whole: Extent, room: int) -> list[Extent]:
    most = room // whole.row_bytes
    return [whole._replace(rows=whole.rows[first : first + most]) for first in whole.rows[::most]]


def _batches(extents: Sequence[Extent], room: int) -> list[list[Extent]]:
    batches: list[list[Extent]] = []
    left = 0
    for extent in extents:
        if extent.size > left:
            batches.append([])
            left = room
        batches[-1].append(extent)
        left -= extent.size
    return batches
