"""A pool counts who holds each of a memory's pages, slots or snapshots, and finds them again by their digests."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Self


class LruPool:
    """Each row is free, held, or idle. An idle row has no holder, but its digest finds it until it is evicted."""

    def __init__(self, size: int, held: Iterable[int] = ()) -> None:
        """A row starts with one holder for each time that `held` lists it."""
        self.size = size
        self.on_evict: Callable[[int], None] = lambda row: None  # It gets a row that still has its digest.
        self.turnover = 0  # how often a row has been taken, or has become idle
        self._holders = [0] * size
        for row in held:
            self._holders[row] += 1
        self._free = [row for row in reversed(range(size)) if not self._holders[row]]
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._row_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def find(self, digest: bytes) -> int | None:
        return self._row_of.get(digest)

    def digest_of_idle(self, row: int) -> bytes | None:
        return self._digest_of[row] if row in self._idle else None

    def next_victims(self, takes: int) -> list[int]:
        """Return the rows that would be evicted, if this many were taken."""
        return list(islice(self._idle, max(0, takes - len(self._free))))

    def is_worth_keeping(self, row: int) -> bool:
        return True

    def inherit(self, row: int, pool: Self, original: int) -> None:
        """Give a row the worth of the one in another pool that it copies. Here, only the order of uses counts."""

    def count_held(self, rows: Iterable[int]) -> int:
        return sum(self._holders[row] > 0 for row in rows)

    def take(self) -> int:
        """Hold an empty row, which must be available. If none is free, evict the least recently used."""
        if not self._free:
            victim = self._choose_victim()
            self.on_evict(victim)
            self._unname(victim)
        self.turnover += 1
        row = self._free.pop()
        self._holders[row] = 1
        return row

    def hold(self, rows: Iterable[int]) -> None:
        """Add a holder to rows that are not free."""
        for row in rows:
            self._idle.pop(row, None)
            self._holders[row] += 1

    def release(self, rows: Sequence[int]) -> None:
        # The last row goes first, so that eviction shortens a prefix from its end.
        for row in reversed(rows):
            self._holders[row] -= 1
            if self._holders[row] > 0:
                continue
            if row in self._digest_of:
                self._idle[row] = None
                self.turnover += 1
            else:
                self._free.append(row)

    def touch(self, rows: Sequence[int]) -> None:
        """Count rows that are not free as used."""
        self.hold(rows)
        self.release(rows)

    def publish(self, row: int, digest: bytes) -> None:
        """Let a digest find a held row. If it finds another already, this one stays private."""
        if digest not in self._row_of:
            self._row_of[digest] = row
            self._digest_of[row] = digest

    def retract(self, rows: Iterable[int]) -> None:
        """Let no digest find these rows. Their holders keep them."""
        for row in rows:
            if row in self._digest_of:
                self._unname(row)

    def forget(self) -> None:
        """Retract every row."""
        self._free += self._idle
        self._idle.clear()
        self._row_of.clear()
        self._digest_of.clear()

    def check(self, held: Iterable[int]) -> None:
        """Assert that the rows have exactly the holders that `held` lists, and that no row is lost."""
        holders = Counter(held)
        assert self._holders == [holders[row] for row in range(self.size)], "a count of holders is wrong"
        assert sorted([*self._free, *self._idle, *holders]) == list(range(self.size)), "a row is lost or repeated"
        assert self._idle.keys() == self._digest_of.keys() - holders.keys(), "the idle rows are not those with digests"
        assert self._row_of == {digest: row for row, digest in self._digest_of.items()}, "a digest finds another row"

    def _choose_victim(self) -> int:
        return next(iter(self._idle))

    def _unname(self, row: int) -> None:
        del self._row_of[self._digest_of.pop(row)]
        if row in self._idle:
            del self._idle[row]
            self._free.append(row)


class SnapshotPool(LruPool):
    """All snapshots have one size, and each saves computing a prefix of its own length. So eviction is by GreedyDual.

    A use gives a snapshot credit for its tokens. An eviction takes the one with the least, and all others lose as much.
    Short prompts thus evict each other many times before they evict a long conversation, and equal ones take turns.
    """

    def __init__(self, size: int, held: Iterable[int] = ()) -> None:
        super().__init__(size, held)
        self._lost = 0  # by every snapshot, in all evictions so far
        self._credits = [0] * size  # each with `_lost` as it was at its last use
        self._tokens = [0] * size  # that each is worth
        self._is_transient = [False] * size

    def is_transient(self, row: int) -> bool:
        return self._is_transient[row]

    def use(self, row: int, tokens: int, *, is_transient: bool) -> None:
        self._credits[row] = self._lost + tokens
        self._tokens[row] = tokens
        self._is_transient[row] = is_transient

    def renew(self, row: int, tokens: int) -> None:
        """A request starts from this snapshot, which stays as transient as it was."""
        self.use(row, tokens, is_transient=self._is_transient[row])

    def is_worth_keeping(self, row: int) -> bool:
        return self._tokens[row] > 0

    def inherit(self, row: int, pool: Self, original: int) -> None:
        self.use(row, pool._tokens[original], is_transient=pool.is_transient(original))

    def next_victims(self, takes: int) -> list[int]:
        return sorted(self._idle, key=self._credits.__getitem__)[: max(0, takes - len(self._free))]

    def supersede(self, row: int) -> None:
        """A request that started from this snapshot is taking a later one. If this is transient, it goes first."""
        if self._is_transient[row]:
            self._credits[row] = 0
            self._tokens[row] = 0

    def _choose_victim(self) -> int:
        victim = min(self._idle, key=self._credits.__getitem__)
        self._lost = max(self._lost, self._credits[victim])
        return victim
