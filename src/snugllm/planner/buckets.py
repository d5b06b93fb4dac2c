"""On a GPU, every step is padded to one of a list of buckets, and the smaller ones replay a CUDA graph.

Padding takes no experts and no attention, so it costs only its rows in the dense matmuls.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

from snugllm.kernels.launch import FEWEST_TOKENS, SIZE_CLASSES, SOME_TOKENS, power_of_two
from snugllm.model.hints import Hints
from snugllm.spec.limits import Limits
from snugllm.spec.machine import Gpu
from snugllm.spec.placement import Placement
from snugllm.spec.sizes import ceil_div
from snugllm.spec.step import PAGE_SIZE, SHORT_SPAN, Bucket, StepShape, padded_sizes

MOST_GRAPHED_TOKENS = 2048
"""A larger step keeps the GPU busy for longer than the host takes to launch it."""

_SMALL_MIXED_SIZES = (16, 32, 64, 128, 192, 256, 384, 512)
_LEAST_SPACING = 256  # of the sizes above those
_SIZES_PER_DOUBLING = 8  # at most


@dataclass(frozen=True)
class Buckets:
    """The buckets of each kind ascend. A step takes the first of its kind that has room for it."""

    decoding: tuple[Bucket, ...]  # of each number of drafts in turn
    mixed: tuple[Bucket, ...]  # for steps with prompts, beside any number of decodes
    bounds: frozenset[int]  # Buckets of up to so many tokens are computed one way, and larger ones another.
    has_graphs: bool

    def __iter__(self) -> Iterator[Bucket]:
        return iter(self.decoding + self.mixed)

    def holding(self, shape: StepShape) -> Bucket:
        candidates = self.mixed if shape.prefills else self.decoding
        return next(bucket for bucket in candidates if bucket.drafts == shape.drafts and bucket.tokens >= shape.tokens)

    @property
    def graphed(self) -> list[Bucket]:
        if not self.has_graphs:
            return []
        return [bucket for bucket in self if not bucket.has_prompts or bucket.tokens <= MOST_GRAPHED_TOKENS]

    @property
    def largest_of_each_way(self) -> list[Bucket]:
        """One of these needs the most memory."""
        return self._largest_within(self.bounds)

    @property
    def largest_graphed(self) -> list[Bucket]:
        """One of these needs the most of the graphs' memory."""
        graphed = self.graphed
        return [bucket for bucket in self._largest_within({*self.bounds, MOST_GRAPHED_TOKENS}) if bucket in graphed]

    @property
    def largest_of_each_class(self) -> list[Bucket]:
        """These reach every launch between them. With drafts, launches vary with both the rows and the tokens."""
        drafted = [bucket for bucket in self.decoding if bucket.drafts]
        return sorted({*self._largest_within({*self.bounds, FEWEST_TOKENS, *SIZE_CLASSES}), *drafted})

    def _largest_within(self, bounds: Iterable[int]) -> list[Bucket]:
        largest: set[Bucket] = set()
        for _, of_kind in groupby(self, key=attrgetter("has_prompts", "drafts")):
            buckets = list(of_kind)
            largest.update(buckets[-1:])
            for bound in bounds:
                largest.update([bucket for bucket in buckets if bucket.tokens <= bound][-1:])
        return sorted(largest)


def plan_buckets(limits: Limits, placement: Placement, gpu: Gpu | None, hints: Hints) -> Buckets:
    """A CPU gains nothing from padding, so there the buckets are only the sizes that the planner traces."""
    slots = limits.max_num_seqs
    budget = limits.max_num_batched_tokens
    decoding = []
    for drafts, most_rows in limits.rows_by_drafts.items():
        row_counts = padded_sizes(most_rows) if gpu else sorted({1, most_rows})
        decoding += [Bucket.decoding(rows, drafts) for rows in row_counts]
    if gpu is None:
        token_counts = {budget, SOME_TOKENS, *hints.step_sizes}  # Small matmuls are cases of their own.
    else:
        token_counts = {budget, *hints.step_sizes, *_SMALL_MIXED_SIZES, *_large_mixed_sizes(budget)}
    return Buckets(
        decoding=tuple(decoding),
        mixed=tuple(
            Bucket(tokens=tokens, rows=min(slots, tokens - 1), has_prompts=True)
            for tokens in sorted(token_counts)
            if 1 < tokens <= budget
        ),
        bounds=hints.step_sizes | {SOME_TOKENS} if gpu else hints.step_sizes,
        has_graphs=gpu is not None and not placement.shares_gpus,
    )


def _large_mixed_sizes(budget: int) -> Iterator[int]:
    size = _SMALL_MIXED_SIZES[-1]
    while size < budget:
        size += max(_LEAST_SPACING, power_of_two(size + 1) // 2 // _SIZES_PER_DOUBLING)
        yield size


def extreme_shapes(bucket: Bucket) -> list[StepShape]:
    """Return steps that fill a bucket, and between them make all the launches and the peak that its cuts can.

    Beside the most decodes there is one more span: a short one, a long one on a cached prefix, or a long one on none.
    """
    tokens = bucket.tokens
    if not bucket.has_prompts:
        return [StepShape.decoding(bucket.rows, bucket.drafts)]
    decodes = bucket.rows - 1
    shapes = [StepShape(decodes, 1, tokens, short_spans=decodes + 1, short_tokens=tokens, scored=range(1))]
    if tokens > SHORT_SPAN:
        shapes.append(_with_long_span(decodes, tokens, cached=tokens))
        shapes.append(_with_long_span(decodes, tokens, cached=0))
    return shapes


def _with_long_span(decodes: int, tokens: int, cached: int) -> StepShape:
    return StepShape(
        decodes=decodes,
        prefills=1,
        tokens=tokens,
        short_spans=decodes,
        short_tokens=decodes,
        long_pages=range(ceil_div(tokens, PAGE_SIZE)),  # A block takes no more than the largest bucket's worth at once.
        long_sizes=((cached, tokens - decodes),),
        scored=range(1),
    )
