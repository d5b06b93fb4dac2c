"""A block that looks a fixed distance back keeps each request's last rows, as `kernels/recent.py` explains."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from snugllm.kernels.recent import KeepRecent, RecentRows, SnapshotRecent, TokenPlaces
from snugllm.kernels.rows.place import WIDEST_ROW
from snugllm.model.batch import Batch
from snugllm.model.builder import Builder
from snugllm.model.stores import Store
from snugllm.spec.placement import Cut
from snugllm.spec.sizes import ceil_div


class Recent:
    """A token may read the rows of `reach` positions, its own included. Every rank that has these has them whole."""

    def __init__(
        self, builder: Builder, name: str, *, reach: int, width: int, dtype: torch.dtype, every: int = 1
    ) -> None:
        # A ring has room for drafts in any plan, so that prefill and decode nodes agree on its size.
        ring = ceil_div(reach + WIDEST_ROW.value, every)
        self._rings = builder.store(name, Store("request", (ring, width), dtype, heads=Cut.of(1)))
        self._snapshots = builder.stores[name].snapshots
        self._every = every

    @contextmanager
    def including(self, batch: Batch, step_rows: Tensor) -> Iterator[RecentRows]:
        """Lend the recent rows together with the step's own, which are kept for later steps."""
        if not batch.bucket.has_prompts:
            self.keep(batch, step_rows)
        yield self._with(batch, step_rows)
        if batch.bucket.has_prompts:
            self.keep(batch, step_rows)

    def keep(self, batch: Batch, step_rows: Tensor) -> None:
        inputs = batch.inputs
        rows = self._with(batch, step_rows)
        if batch.bucket.has_prompts and self._snapshots is not None:
            batch.run(
                SnapshotRecent(
                    rows=rows,
                    spans=inputs.prefill_spans,
                    snapshot_rows=inputs.snapshot_rows,
                    snapshot_lengths=inputs.snapshot_lengths,
                    into=self._snapshots,
                )
            )
        batch.run(KeepRecent(rows, inputs.locations, inputs.lengths))

    def _with(self, batch: Batch, step_rows: Tensor) -> RecentRows:
        inputs = batch.inputs
        places = TokenPlaces(
            visible=inputs.visible,
            token_spans=inputs.token_spans,
            slots=inputs.slots,
            query_starts=inputs.query_starts,
            has_prompts=batch.bucket.has_prompts,
        )
        return RecentRows(self._rings, step_rows, places, self._every)
