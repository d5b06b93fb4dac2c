"""Each rank carries out a step's copies here."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from snugllm.model.stores import HeldStore
from snugllm.spec.copies import Copy, InSlot, InSnapshot, Place


def carry_out(copies: Sequence[Copy], stores: Mapping[str, HeldStore]) -> None:
    """Queue copies between slots and snapshots in their order, in the current stream. They allocate nothing."""
    for copy in copies:
        for held in stores.values():
            if held.store.per == "request":
                _row(held, copy.target).copy_(_row(held, copy.source), non_blocking=True)


def _row(held: HeldStore, place: Place) -> Tensor:
    if isinstance(place, InSlot):
        return held.rows[place.index]
    assert isinstance(place, InSnapshot)
    assert held.snapshots is not None
    return held.snapshots[place.index]
