"""The cache lists here the copies that the step being chosen needs, in the order in which they must run."""

from collections.abc import Mapping

from snugllm.spec.copies import Copy, InPages, InRamPages


class CopyQueue:
    """Pages are evicted one by one, and leave in one copy for as long as nothing else comes between them."""

    def __init__(self) -> None:
        self._copies: list[Copy] = []
        self._evicted: dict[int, int] = {}  # the pages of the next copy, by their rows in RAM

    def __bool__(self) -> bool:
        return bool(self._copies or self._evicted)

    def add(self, copy: Copy) -> None:
        self._join_evictions()
        self._copies.append(copy)

    def add_eviction(self, page: int, row: int) -> None:
        """If RAM reuses a row, only its last page is copied. So the pages of one copy may go in any order."""
        self._evicted[row] = page

    def take(self) -> list[Copy]:
        self._join_evictions()
        copies = self._copies
        self._copies = []
        return copies

    def _join_evictions(self) -> None:
        if self._evicted:
            self._copies.append(saving_pages(self._evicted))
            self._evicted = {}


def saving_pages(by_row: Mapping[int, int]) -> Copy:
    """Return the copy of these pages of the device to their rows in RAM."""
    return Copy(source=InPages(list(by_row.values())), target=InRamPages(list(by_row)))
