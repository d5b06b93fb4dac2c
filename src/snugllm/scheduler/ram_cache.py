"""The prefix cache keeps in RAM what the device evicts, and orders the copies between the two.

An eviction has to wait for its copy. So the rows that are next in line are saved ahead of time, beside the steps.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Generic, TypeVar

from snugllm.scheduler.copy_queue import CopyQueue, saving_pages
from snugllm.scheduler.pool import LruPool, SnapshotPool
from snugllm.spec.copies import Copy, InPages, InRamPages, InRamSnapshot, InSlot, InSnapshot
from snugllm.spec.limits import Limits
from snugllm.spec.sizes import ceil_div
from snugllm.spec.step import PAGE_SIZE

_FURTHER_SAVES = 8  # pages that a step saves, beyond as many as it computes. Each costs it a little of the bus.

Pool = TypeVar("Pool", bound=LruPool)


class _Tier(Generic[Pool]):
    """A tier joins one of the device's pools to the pool in RAM behind it."""

    def __init__(self, device: Pool, ram: Pool, ahead: int) -> None:
        """It saves what the device would evict for the next `ahead` rows that are taken."""
        self.device = device
        self.ram = ram
        self._ahead = ahead
        self._in_line: deque[int] = deque()  # the device's rows that are to be saved
        self._turnover = 0  # of the device's pool, when the line was drawn up

    def save(self, row: int) -> int | None:
        """Return the row in RAM that one of the device's is to be copied to, unless it needs none or none is left."""
        digest = self.device.digest_of_idle(row)
        if digest is None or not self.device.is_worth_keeping(row):
            return None
        found = self.ram.find(digest)
        if found is not None:
            self.ram.inherit(found, self.device, row)
            self.ram.touch([found])
            return None
        if not self.ram.available:
            return None
        target = self.ram.take()
        self.ram.inherit(target, self.device, row)
        self.ram.publish(target, digest)
        self.ram.release([target])
        return target

    def save_ahead(self, most: int) -> dict[int, int]:
        """Return up to `most` of the device's rows that are next in line, by the rows in RAM that they go to."""
        # Drawing up the line takes a time that grows with its length, so a longer one is drawn up more rarely.
        if not self._in_line and self.device.turnover - self._turnover > self._ahead // 4:
            self._turnover = self.device.turnover
            self._in_line.extend(self.device.next_victims(self._ahead))
        saves: dict[int, int] = {}
        while self._in_line and len(saves) < most:
            row = self._in_line.popleft()
            target = self.save(row)
            if target is not None:
                saves[target] = row
        return saves

    def find_all(self, digests: Iterable[bytes]) -> list[int]:
        """Return the rows in RAM that have any of these digests."""
        return [row for row in map(self.ram.find, digests) if row is not None]


class RamCache:
    """No row in RAM is held between two calls. The device copies in order, so a row is read before it is reused."""

    def __init__(self, limits: Limits, pages: LruPool, snapshots: SnapshotPool, copies: CopyQueue) -> None:
        """Stand behind the device's pools. What is saved ahead is in both memories, so it gets a small part of RAM."""
        at_one_go = max(limits.request_pages, ceil_div(limits.max_num_batched_tokens, PAGE_SIZE))
        self._pages = _Tier(pages, LruPool(limits.ram_pages), ahead=min(at_one_go, limits.ram_pages // 4))
        self._snapshots = _Tier(snapshots, SnapshotPool(limits.ram_snapshots), ahead=min(1, limits.ram_snapshots // 4))
        self.find_page = self._pages.ram.find
        self.find_snapshot = self._snapshots.ram.find
        pages.on_evict = self._evict_page
        snapshots.on_evict = self._evict_snapshot
        self._copies = copies

    def bring_pages(self, digests: Sequence[bytes]) -> list[int]:
        """Hold pages of the device for these that are in RAM, and return them. They must be available."""
        if not digests:
            return []
        device = self._pages.device
        rows = self._pages.find_all(digests)
        self._pages.ram.hold(rows)
        pages = [device.take() for _ in rows]
        for page, digest in zip(pages, digests, strict=True):
            device.publish(page, digest)
        self._copies.add(Copy(source=InRamPages(rows), target=InPages(pages)))
        self._pages.ram.release(rows)
        return pages

    def bring_states(self, snapshot: InRamSnapshot, slot: int, tokens: int) -> None:
        """Start a slot from a snapshot in RAM, which follows this many tokens."""
        ram = self._snapshots.ram
        ram.renew(snapshot.index, tokens)
        ram.touch([snapshot.index])
        self._copies.add(Copy(source=snapshot, target=InSlot(slot)))

    def save_ahead(self, tokens: int) -> list[Copy]:
        """Return the saves of a step with this many tokens. No idle row may be one that its spans write."""
        pages = self._pages.save_ahead(most=tokens // PAGE_SIZE + _FURTHER_SAVES)
        saves = [saving_pages(pages)] if pages else []
        for row, snapshot in self._snapshots.save_ahead(most=1).items():
            saves.append(Copy(source=InSnapshot(snapshot), target=InRamSnapshot(row)))
        return saves

    def retract(self, page_digests: Sequence[bytes]) -> None:
        """Let nobody find these pages, or the snapshots that follow them."""
        for tier in (self._pages, self._snapshots):
            tier.ram.retract(tier.find_all(page_digests))

    def supersede(self, digests: Sequence[bytes]) -> None:
        """A request that started from these snapshots is taking a later one."""
        for row in self._snapshots.find_all(digests):
            self._snapshots.ram.supersede(row)

    def forget(self) -> None:
        self._pages.ram.forget()
        self._snapshots.ram.forget()

    def check(self) -> None:
        """Assert that no row is held or lost."""
        self._pages.ram.check(held=())
        self._snapshots.ram.check(held=())

    def _evict_page(self, page: int) -> None:
        row = self._pages.save(page)
        if row is not None:
            self._copies.add_eviction(page, row)

    def _evict_snapshot(self, snapshot: int) -> None:
        row = self._snapshots.save(snapshot)
        if row is not None:
            self._copies.add(Copy(source=InSnapshot(snapshot), target=InRamSnapshot(row)))
