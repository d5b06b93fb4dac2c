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


Place: TypeAlias = InPages | InSlot | InSnapshot


class Copy(Struct, frozen=True):
    """A step's copies run in order, before its spans. A pull's run beside the steps, while their request waits."""

    source: Place
    target: Place
