"""A lease's name: a secret, and then a digest of the prompt whose pages it holds."""

import hashlib
import secrets
from array import array

NODE_ROUTE, LEASES_ROUTE = "/kv_transfer", "/kv_transfer/leases"


def new_lease(prompt: list[int]) -> str:
    return secrets.token_hex(16) + _digest(prompt)


def is_for(lease: str, prompt: list[int]) -> bool:
    """Another prompt's pages would spoil the answer, and the prefix cache after it."""
    return lease.endswith(_digest(prompt))


def _digest(prompt: list[int]) -> str:
    return hashlib.blake2b(array("i", prompt), digest_size=16).hexdigest()
