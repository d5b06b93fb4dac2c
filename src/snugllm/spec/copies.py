"""These orders copy a request's pages or states from one place to another."""

from typing import TypeAlias

from msgspec import Struct


class InPages(Struct, frozen=True, tag=True):
    """This place is some pages, in every store per token."""

    indices: list[int]


class InSlot(Struct, frozen=True, tag=True):
    """This place is the states of the request that runs in a slot."""

    index: int


class InSnapshot(Struct, frozen=True, tag=True):
    """This place is the states that a snapshot holds."""

    index: int


class InRamPages(Struct, frozen=True, tag=True):
    """This place is some of the pages that the prefix cache keeps in RAM."""

    indices: list[int]


class InRamSnapshot(Struct, frozen=True, tag=True):
    """This place is one of the snapshots that the prefix cache keeps in RAM."""

    index: int


Place: TypeAlias = InPages | InSlot | InSnapshot | InRamPages | InRamSnapshot


class Copy(Struct, frozen=True):
    """A step's copies run in order, before its spans. Its saves run beside those, and so do the copies of a pull."""

    source: Place
    target: Place
