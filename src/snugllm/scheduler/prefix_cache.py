"""The cache shares pages and snapshots by their digests, and evicts those that are least worth keeping."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from snugllm.scheduler.cache import Hit, StepCopies
from snugllm.scheduler.copy_queue import CopyQueue
from snugllm.scheduler.pool import LruPool, SnapshotPool
from snugllm.scheduler.ram_cache import RamCache
from snugllm.scheduler.request import Request, Reservation
from snugllm.spec.copies import Copy, InRamSnapshot, InSlot, InSnapshot
from snugllm.spec.handover import LeasedPrefix
from snugllm.spec.limits import Limits
from snugllm.spec.sizes import ceil_div
from snugllm.spec.step import PAGE_SIZE, SnapshotAt

_UNSTABLE_TAIL = 8  # tokens. Chat templates end a prompt with a few, such as <think>, that the next turn leaves out.
_WORTH_A_SNAPSHOT = 1024  # tokens


class _Refusal(NamedTuple):
    """A waiting request was refused, since it would take this many of the available pages.

    While running requests only grow, that number falls only if one of them publishes a page that the device lacked.
    """

    request: Request
    pages: int
    lacked: bytes | None  # the first such page's digest


class _Filling(NamedTuple):
    """A snapshot is held for a request, whose states it is getting."""

    request: Request
    snapshot: SnapshotAt
    is_transient: bool

    @property
    def last_page(self) -> int:
        return self.snapshot.length // PAGE_SIZE - 1


class PrefixCache:
    """This implements `Cache`, whose methods state the contracts.

    A request with states takes up to two snapshots. One is shortly before the end of its prompt, for a request that
    goes on from there. The other is where its pages matched further than any snapshot, since prompts branch there.

    A snapshot inside a tool loop is *transient*: it is the first to be evicted once the loop's next prompt has its own.
    So a long loop keeps the snapshot of the user's message, after which templates rewrite the loop at the next message.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._pages = LruPool(limits.pages)
        self._slots = LruPool(limits.max_num_seqs)
        self._snapshots = SnapshotPool(limits.snapshots)
        self._copies = CopyQueue()
        self._ram = RamCache(limits, self._pages, self._snapshots, self._copies)
        self._reservations: dict[Request, Reservation] = {}
        self._stopping: dict[Request, Reservation] = {}  # of the requests that have snapshots still to take
        self._leases: dict[str, LeasedPrefix] = {}
        self._lease_clients: dict[str, int] = {}  # of the leases that hold a snapshot, or are about to
        self._filling: list[_Filling] = []  # by the spans of the step that is being chosen
        self._refusal: _Refusal | None = None

    @property
    def held_pages(self) -> int:
        return self._pages.size - self._pages.available

    def match(self, request: Request) -> Hit:
        pages = []
        for index in range(request.reusable_pages):
            digest = request.digest(index)
            page = self._pages.find(digest)
            if page is None and self._ram.find_page(digest) is None:
                break
            pages.append(page)
        if not self._limits.has_states:
            return Hit(pages)
        for count in range(len(pages), 0, -1):
            if count * PAGE_SIZE < request.remote_length:
                break
            snapshot = self._find_snapshot(request.digest(count - 1))
            if snapshot is not None:
                return Hit(pages[:count], snapshot, pages_beyond=pages[count:])
        if request.remote_length:  # The pull brings the states, so every page that matches is of use.
            return Hit(pages)
        return Hit(pages=[], pages_beyond=pages)

    def should_wait(self, request: Request, held: Collection[int]) -> bool:
        if any(request.shares_page(each.request, each.last_page) for each in self._filling):
            return True
        for other, reservation in self._stopping.items():
            if other.job.request_id in held:
                continue
            if any(request.shares_page(other, stop // PAGE_SIZE - 1) for stop in reservation.stops):
                return True
        if not self._leases_snapshot(request):
            return False
        # A client's leases end only after all its prompts have run, so a client that has one must not wait for more.
        clients = self._lease_clients.values()
        return len(clients) >= self._limits.snapshots and request.job.client not in clients

    def has_room(self, request: Request, spare_pages: int) -> bool:
        room = self._pages.available - spare_pages
        if not self._slots.available or self._is_still_refused(request, room):
            return False
        hit = self.match(request)
        needed = ceil_div(request.length, PAGE_SIZE) - self._pages.count_held(_on_device(hit.pages))
        if needed <= room:
            return True
        matched = [*hit.pages, *hit.pages_beyond, None].index(None)
        lacked = request.digest(matched) if matched < request.reusable_pages else None
        self._refusal = _Refusal(request, pages=needed, lacked=lacked)
        return False

    def admit(self, request: Request, hit: Hit) -> Reservation:
        self._refusal = None
        # These count as used. The request's own copies of them stay private, so its snapshots will depend on these.
        self._pages.touch(_on_device(hit.pages_beyond))
        reservation = Reservation(
            slot=self._slots.take(),
            pages=self._hold_hit(request, hit),
            published=len(hit.pages),
            stops=self._choose_stops(request, hit),
        )
        self._reservations[request] = reservation
        self.reserve(request, request.length)
        if hit.snapshot is not None:
            self._start_from(hit.snapshot, reservation, hit.length)
            reservation.snapshot_digests.append(request.digest(len(hit.pages) - 1))
        if reservation.stops:
            self._stopping[request] = reservation
        if self._leases_snapshot(request):
            self._lease_clients[request.job.lease] = request.job.client
        return reservation

    def reserve(self, request: Request, end: int) -> bool:
        pages = self._reservations[request].pages
        lacking = ceil_div(end, PAGE_SIZE) - len(pages)
        if lacking > self._pages.available:
            return False
        for _ in range(lacking):
            pages.append(self._pages.take())
        return True

    def prepare(self, request: Request) -> None:
        reservation = self._reservations[request]
        if reservation.to_restore is not None:
            self._copies.add(Copy(source=InSnapshot(reservation.to_restore), target=InSlot(reservation.slot)))
            self._snapshots.release([reservation.to_restore])  # A copy that overwrites it will come after this one.
            reservation.to_restore = None
        if reservation.stops and reservation.stops[0] == request.scheduled:
            filling = self._reach_stop(request)
            if filling:
                self._copies.add(Copy(source=InSlot(reservation.slot), target=InSnapshot(filling.snapshot.index)))
                self._offer(filling)

    def snapshot_before(self, request: Request, end: int) -> SnapshotAt | None:
        stops = self._reservations[request].stops
        filling = self._reach_stop(request) if stops and stops[0] < end else None
        if filling is None:
            return None
        self._filling.append(filling)
        return filling.snapshot

    def close_step(self, tokens: int) -> StepCopies:
        saves = self._ram.save_ahead(tokens)  # It comes first, since the fillings are about to be idle.
        for filling in self._filling:
            self._offer(filling)
        self._filling = []
        return StepCopies(self._copies.take(), saves)

    def commit(self, request: Request, length: int) -> None:
        if not request.shares_pages:
            return
        reservation = self._reservations[request]
        for index in range(reservation.published, length // PAGE_SIZE):
            self._pages.publish(reservation.pages[index], request.digest(index))
            reservation.published += 1

    def release(self, request: Request) -> None:
        self._refusal = None
        reservation = self._reservations.pop(request)
        self._stopping.pop(request, None)
        self._pages.release(reservation.pages)
        self._slots.release([reservation.slot])
        self._snapshots.release(reservation.snapshots)
        if request.job.lease not in self._leases:
            self._lease_clients.pop(request.job.lease, None)

    def retract(self, request: Request) -> None:
        self._refusal = None
        reservation = self._reservations[request]
        self._pages.retract(reservation.pages)
        self._snapshots.retract(self._find_snapshots(reservation))
        self._ram.retract([request.digest(page) for page in range(reservation.published)])

    def lease(self, request: Request) -> LeasedPrefix:
        reservation = self._reservations[request]
        length = len(request.job.prompt) - 1
        if reservation.to_lease is not None:
            length -= length % PAGE_SIZE
        elif self._limits.has_states:
            length = 0  # Pages are of no use without the states that follow them.
            self._lease_clients.pop(request.job.lease, None)
        prefix = LeasedPrefix(length, reservation.pages[: ceil_div(length, PAGE_SIZE)], snapshot=reservation.to_lease)
        self._pages.hold(prefix.pages)
        self._leases[request.job.lease] = prefix
        reservation.to_lease = None
        return prefix

    def end_lease(self, lease: str) -> None:
        self._refusal = None
        prefix = self._leases.pop(lease)
        self._lease_clients.pop(lease, None)
        self._pages.release(prefix.pages)
        if prefix.snapshot is not None:
            self._snapshots.release([prefix.snapshot])

    def forget(self) -> None:
        self._refusal = None
        self._pages.forget()
        self._snapshots.forget()
        self._ram.forget()

    def reset(self, keep: Collection[Request]) -> None:
        self._reservations = {request: self._reservations[request] for request in keep}
        self._lease_clients = {name: client for name, client in self._lease_clients.items() if name in self._leases}
        self._stopping = {}
        self._filling = []
        self._refusal = None
        pages, slots, snapshots = self._list_held()
        self._pages = LruPool(self._limits.pages, held=pages)
        self._slots = LruPool(self._limits.max_num_seqs, held=slots)
        self._snapshots = SnapshotPool(self._limits.snapshots, held=snapshots)
        self._copies = CopyQueue()
        self._ram = RamCache(self._limits, self._pages, self._snapshots, self._copies)

    def check(self) -> None:
        pages, slots, snapshots = self._list_held()
        self._pages.check(pages)
        self._slots.check(slots)
        self._snapshots.check(snapshots)
        self._ram.check()
        assert not self._copies, "a copy has no step"
        assert len(set(slots)) == len(slots), "a slot has two requests"
        for request, reservation in self._stopping.items():
            assert self._reservations[request] is reservation, "a request that is gone would be waited for"
            assert request.scheduled <= reservation.stops[0] < request.length, "a snapshot will never be taken"
        open_leases = {*self._leases, *(request.job.lease for request in self._reservations)}
        assert self._lease_clients.keys() <= open_leases, "a lease that is gone would be waited for"

    def _list_held(self) -> tuple[list[int], list[int], list[int]]:
        """List the pages, the slots and the snapshots, each once for every request or lease that holds it."""
        pages = []
        slots = []
        snapshots = []
        for reservation in self._reservations.values():
            pages += reservation.pages
            slots.append(reservation.slot)
            snapshots += reservation.snapshots
        for prefix in self._leases.values():
            pages += prefix.pages
            if prefix.snapshot is not None:
                snapshots.append(prefix.snapshot)
        return pages, slots, snapshots

    def _find_snapshot(self, digest: bytes) -> InSnapshot | InRamSnapshot | None:
        on_device = self._snapshots.find(digest)
        if on_device is not None:
            return InSnapshot(on_device)
        in_ram = self._ram.find_snapshot(digest)
        return None if in_ram is None else InRamSnapshot(in_ram)

    def _hold_hit(self, request: Request, hit: Hit) -> list[int]:
        """Hold a hit's pages on the device. Those that are there come first, or the others might evict them."""
        self._pages.hold(_on_device(hit.pages))
        in_ram = [request.digest(index) for index, page in enumerate(hit.pages) if page is None]
        brought = iter(self._ram.bring_pages(in_ram))
        return [next(brought) if page is None else page for page in hit.pages]

    def _start_from(self, snapshot: InSnapshot | InRamSnapshot, reservation: Reservation, tokens: int) -> None:
        if isinstance(snapshot, InRamSnapshot):
            self._ram.bring_states(snapshot, reservation.slot, tokens)
            return
        reservation.to_restore = snapshot.index
        self._snapshots.hold([snapshot.index])
        self._snapshots.renew(snapshot.index, tokens)

    def _is_still_refused(self, request: Request, room: int) -> bool:
        refusal = self._refusal
        if refusal is None or refusal.request is not request or refusal.pages <= room:
            return False
        return refusal.lacked is None or self._pages.find(refusal.lacked) is None

    def _leases_snapshot(self, request: Request) -> bool:
        return request.awaits_lease and self._limits.snapshots > 0 and request.length > PAGE_SIZE

    def _choose_stops(self, request: Request, hit: Hit) -> list[int]:
        if not self._limits.snapshots:
            return []
        stops = set()
        if request.awaits_lease:
            stops.add((request.length - 1) // PAGE_SIZE * PAGE_SIZE)
        elif request.shares_pages:
            stable = (request.length - _UNSTABLE_TAIL) // PAGE_SIZE * PAGE_SIZE
            stops.add(max(stable, hit.length, request.remote_length))
        # A conversation matches a little beyond its snapshot in every turn, and that is no branch.
        beyond = len(hit.pages_beyond) * PAGE_SIZE
        if beyond >= min(hit.length, _WORTH_A_SNAPSHOT):
            stops.add(hit.length + beyond)
        return sorted(stops - {0})

    def _reach_stop(self, request: Request) -> _Filling | None:
        """Hold a snapshot for the request's next stop. Return it to be filled, unless one has those states already.

        If all snapshots are held, the request goes without.
        """
        reservation = self._reservations[request]
        length = reservation.stops.pop(0)
        if not reservation.stops:
            del self._stopping[request]
        found = self._snapshots.find(request.digest(length // PAGE_SIZE - 1)) if request.shares_pages else None
        is_transient = request.job.in_tool_loop and not reservation.stops
        if found is not None:
            self._snapshots.hold([found])
            is_transient &= self._snapshots.is_transient(found)
            self._offer(_Filling(request, SnapshotAt(found, length), is_transient))
            return None
        if not self._snapshots.available:
            return None
        for earlier in self._find_snapshots(reservation):
            self._snapshots.supersede(earlier)
        self._ram.supersede(reservation.snapshot_digests)
        return _Filling(request, SnapshotAt(self._snapshots.take(), length), is_transient)

    def _offer(self, filled: _Filling) -> None:
        """Let others find a snapshot that is held for a request, and hand it to its lease or else let go of it."""
        request = filled.request
        snapshot = filled.snapshot.index
        reservation = self._reservations[request]
        self._refusal = None
        self._snapshots.use(snapshot, filled.snapshot.length, is_transient=filled.is_transient)
        if request.shares_pages:
            digest = request.digest(filled.last_page)
            self._snapshots.publish(snapshot, digest)
            reservation.snapshot_digests.append(digest)
        if request.awaits_lease and not reservation.stops:
            reservation.to_lease = snapshot
        else:
            self._snapshots.release([snapshot])

    def _find_snapshots(self, reservation: Reservation) -> list[int]:
        """Return those that a request started from or took, and that are still there."""
        found = map(self._snapshots.find, reservation.snapshot_digests)
        return [snapshot for snapshot in found if snapshot is not None]


def _on_device(pages: Sequence[int | None]) -> list[int]:
    return [page for page in pages if page is not None]
