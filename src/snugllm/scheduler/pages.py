"""The KV cache's pages: who holds each, and which can be found again by their tokens."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence


def root_digest(salt: str) -> bytes:
    """Stands before a request's first page. It is never a page's own digest, so no salt can pose as a prefix."""
    return hashlib.blake2b(salt.encode(errors="surrogatepass"), digest_size=32, person=b"salt").digest()


def page_digest(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Names a full page by its tokens and all before them. Nobody can craft a collision."""
    return hashlib.blake2b(previous + array("i", tokens).tobytes(), digest_size=32).digest()


class PagePool:
    """Each page is free, held by requests and leases, or idle: held only by the prefix cache."""

    def __init__(self, pages: int) -> None:
        self.size = pages
        self._free = list(reversed(range(pages)))
        self._holders = [0] * pages
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def lookup(self, digests: Iterable[bytes]) -> list[int]:
        """The cached pages of the longest prefix. They are not held yet."""
        pages = []
        for digest in digests:
            if (page := self._page_of.get(digest)) is None:
                break
            pages.append(page)
        return pages

    def has_room(self, cached: Sequence[int], new: int) -> bool:
        return new + sum(page in self._idle for page in cached) <= self.available

    def acquire(self, cached: Sequence[int], new: int) -> list[int] | None:
        """Hold the `cached` pages and `new` empty ones, or else nothing at all."""
        if not self.has_room(cached, new):
            return None
        for page in cached:
            self._idle.pop(page, None)
        return self.hold([*cached, *(self._free.pop() if self._free else self._evict() for _ in range(new))])

    def hold(self, pages: Sequence[int]) -> list[int]:
        """Add a holder to pages that are neither free nor idle."""
        for page in pages:
            self._holders[page] += 1
        return list(pages)

    def publish(self, page: int, digest: bytes) -> None:
        """Offer a full page to later requests. If its twin is cached already, it stays private."""
        if digest not in self._page_of:
            self._page_of[digest] = page
            self._digest_of[page] = digest

    def retract(self, pages: Sequence[int]) -> None:
        """Take pages that a request holds out of the prefix cache."""
        for page in pages:
            if (digest := self._digest_of.pop(page, None)) is not None:
                del self._page_of[digest]

    def release(self, pages: Sequence[int]) -> None:
        # Last page first, so that eviction shortens a prefix from its end.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] > 0:
                continue
            if page in self._digest_of:
                self._idle[page] = None
            else:
                self._free.append(page)

    def forget(self) -> None:
        """Empty the prefix cache. Requests keep the pages that they hold."""
        self._free += self._idle
        self._idle.clear()
        self._page_of.clear()
        self._digest_of.clear()

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._digest_of.pop(page)]
        return page
