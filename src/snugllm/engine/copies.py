"""Each rank carries out a step's copies here."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from snugllm.model.stores import HeldStore
from snugllm.spec.copies import Copy, InSlot, InSnapshot, Place

_WORDS = {dtype.itemsize: dtype for dtype in (torch.int8, torch.int16, torch.int32)}


class StateCopier:
    """It copies all of a request's states at once. On a GPU, that takes a launch for some 64 stores."""

    def __init__(self, stores: Mapping[str, HeldStore]) -> None:
        states = [held for held in stores.values() if held.store.per == "request"]
        # torch joins the copies only if all have one type.
        word = _WORDS[math.gcd(max(_WORDS), *(held.store.row_bytes for held in states))]
        self._slots = [held.rows.flatten(1).view(word) for held in states]
        self._snapshots = [held.snapshots.flatten(1).view(word) for held in states if held.snapshots is not None]

    def carry_out(self, copies: Sequence[Copy]) -> None:
        """Queue copies between slots and snapshots in their order, in the current stream. They allocate nothing."""
        if not self._slots:  # This rank has none of the heads.
            return
        for copy in copies:
            torch._foreach_copy_(self._rows(copy.target), self._rows(copy.source), non_blocking=True)

    def _rows(self, place: Place) -> list[Tensor]:
        assert isinstance(place, InSlot | InSnapshot)
        stores = self._slots if isinstance(place, InSlot) else self._snapshots
        return [rows[place.index] for rows in stores]
