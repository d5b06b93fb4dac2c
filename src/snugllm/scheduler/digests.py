"""A digest names a prefix of whole pages. The prefix cache finds both its last page and its snapshot by that name."""

import hashlib
from array import array
from collections.abc import Sequence


def root_digest(salt: str) -> bytes:
    """Return what stands before a request's first page. It is no page's digest, so no salt can pose as a prefix."""
    return hashlib.blake2b(salt.encode(errors="surrogatepass"), digest_size=32, person=b"salt").digest()


def page_digest(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Name a full page by its tokens and all before them. Nobody can craft a collision."""
    return hashlib.blake2b(previous + array("i", tokens).tobytes(), digest_size=32).digest()
