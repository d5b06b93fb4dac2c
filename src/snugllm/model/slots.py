"""The device owns each slot's length and its last sample, so that a step can be sent before the last is read."""

from torch import Tensor

from snugllm.kernels.attention.page_table import ListPages
from snugllm.kernels.rows.accept import OUTCOME_HEADER, AcceptRows
from snugllm.kernels.rows.place import WIDEST_ROW, PlaceRows, RowPlaces
from snugllm.model.batch import Batch
from snugllm.model.builder import Builder
from snugllm.model.sampler import Sampler
from snugllm.spec.step import Bucket


class Slots:
    def __init__(self, builder: Builder) -> None:
        limits = builder.limits
        slots = limits.max_num_seqs
        self.lengths = builder.table(slots)
        self.last_sampled = builder.table(slots)
        self.drafts = builder.table(slots, WIDEST_ROW.value)  # by the step's row, and not by slot
        self.outcomes = builder.table(OUTCOME_HEADER * slots + limits.most_samples)
        self._pages = builder.table(slots, limits.request_pages)
        self._preludes = builder.preludes

    def list_pages(self, batch: Batch) -> None:
        """Enter the step's new pages in the page table, and list those of its spans."""
        inputs = batch.inputs
        batch.run(
            ListPages(
                table=self._pages,
                slots=inputs.slots,
                new_starts=inputs.new_starts,
                new_pages=inputs.new_pages,
                page_starts=inputs.page_starts,
                into=batch.table.pages,
            )
        )

    def place(self, batch: Batch, *, shift: int = 0, is_causal: bool = True) -> None:
        """Complete the inputs of the pending spans, as `PlaceRows` does, and derive all that the blocks share."""
        inputs = batch.inputs
        batch.run(
            PlaceRows(
                slots=inputs.slots,
                draft_limits=inputs.draft_limits,
                slot_lengths=self.lengths,
                last_sampled=self.last_sampled,
                drafts=self.drafts,
                page_starts=inputs.page_starts,
                pages=batch.table.pages,
                width=batch.bucket.width,
                into=RowPlaces._make(getattr(inputs, name) for name in RowPlaces._fields),
                shift=shift,
                is_causal=is_causal,
            )
        )
        for prelude in self._preludes:
            prelude(batch)

    def accept(self, batch: Batch, sampler: Sampler) -> None:
        """Take the step's samples, and fill its `outcomes`."""
        inputs = batch.inputs
        bucket = batch.bucket
        batch.run(
            AcceptRows(
                sampled=sampler.sampled,
                width=bucket.width,
                slots=inputs.slots,
                query_starts=inputs.query_starts,
                lengths=inputs.lengths,
                tokens=inputs.tokens,
                in_use=inputs.in_use,
                visible=inputs.visible,
                following=inputs.following,
                decode_lengths=inputs.decode_lengths,
                slot_lengths=self.lengths,
                last_sampled=self.last_sampled,
                seen=sampler.seen,
                into=outcome_rows(self.outcomes, bucket, bucket.rows),
            )
        )


def outcome_rows(outcomes: Tensor, bucket: Bucket, spans: int) -> Tensor:
    """View the start of a buffer as the outcomes of a step's first spans."""
    return outcomes[: spans * (OUTCOME_HEADER + bucket.width)].view(spans, -1)
