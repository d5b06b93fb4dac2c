"""Orders to copy a request's pages or states from one place to another."""

from typing import TypeAlias

from msgspec import Struct


class InSlot(Struct, frozen=True, tag=True):
    """The states of the request that runs in a slot."""

    index: int


class InSnapshot(Struct, frozen=True, tag=True):
    """The states that a snapshot holds."""

    index: int


Place: TypeAlias = InSlot | InSnapshot


class Copy(Struct, frozen=True):
    source: Place
    target: Place
