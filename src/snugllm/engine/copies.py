"""Each rank carries out a step's copies here."""

from collections.abc import Sequence
from typing import Any

import torch

from snugllm.kernels.copy_rows import as_words
from snugllm.kernels.operation import Run
from snugllm.model.program import Program
from snugllm.spec.copies import Copy, InPages, InRamPages, InRamSnapshot, InSlot, InSnapshot
from snugllm.spec.step import Step


class Copier:
    """It copies all of a request's states at once, and all of some pages. Saves have a stream of their own."""

    def __init__(self, program: Program, run: Run) -> None:
        self._run = run
        self._ram = program.ram_stores
        states = [held for held in program.stores.values() if held.store.per == "request"]
        # torch joins the copies of some 64 stores in one launch, but only if all have one type.
        self._states = {
            InSlot: as_words([held.rows for held in states]),
            InSnapshot: as_words([held.snapshots for held in states if held.snapshots is not None]),
            InRamSnapshot: as_words(self._ram.snapshots),
        }
        self._device = program.weights.arena.module
        self._saving: Any = self._device.Stream()
        self._is_saving = False

    def carry_out(self, step: Step) -> None:
        """Queue a step's copies in the current stream, behind the last step's saves. Then start its own saves."""
        if self._is_saving:
            self._device.current_stream().wait_stream(self._saving)
        self._is_saving = bool(step.saves)
        self._queue(step.copies, in_background=False)
        if step.saves:
            self._saving.wait_stream(self._device.current_stream())
            with self._device.stream(self._saving):
                self._queue(step.saves, in_background=True)

    def rehearse(self) -> None:
        """Make each kind of copy that the limits allow, in both streams."""
        copies = [Copy(source=InPages([]), target=InRamPages([]))]
        if self._states[InSnapshot]:
            copies.append(Copy(source=InSlot(0), target=InSnapshot(0)))
        self.carry_out(Step([], copies=copies, saves=copies[:1]))

    def _queue(self, copies: Sequence[Copy], *, in_background: bool) -> None:
        for copy in copies:
            source = copy.source
            target = copy.target
            if isinstance(source, InPages | InRamPages):
                assert isinstance(target, InPages | InRamPages)
                to_ram = isinstance(target, InRamPages)
                self._ram.copy_pages(
                    self._run, source.indices, target.indices, to_ram=to_ram, in_background=in_background
                )
            elif self._states[InSlot]:  # A rank may have none of the heads.
                assert not isinstance(target, InPages | InRamPages)
                sources = [rows[source.index] for rows in self._states[type(source)]]
                targets = [rows[target.index] for rows in self._states[type(target)]]
                torch._foreach_copy_(targets, sources, non_blocking=True)
