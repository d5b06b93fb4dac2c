"""A few step shapes stand for all that the scheduler can send.

A step's launches change only at the sizes where tiles do, and at those that a block declares in its hints.
"""

from collections.abc import Iterator

from snugllm.kernels.launch import SIZE_CLASSES
from snugllm.model.hints import Hints
from snugllm.spec.limits import Limits
from snugllm.spec.sizes import ceil_div
from snugllm.spec.step import PAGE_SIZE, SHORT_SPAN, SHORT_STEP, StepShape


def peak_shapes(limits: Limits, hints: Hints) -> list[StepShape]:
    """Return the largest steps of each way in which blocks compute. One of them needs the most memory."""
    return _largest_of_each(limits, hints.step_sizes)


def covering_shapes(limits: Limits, hints: Hints) -> list[StepShape]:
    """Return steps that reach every launch between them, smallest first."""
    return _largest_of_each(limits, hints.step_sizes.union(SIZE_CLASSES))


def _largest_of_each(limits: Limits, bounds: frozenset[int]) -> list[StepShape]:
    budget = limits.max_num_batched_tokens
    sizes = sorted({min(bound, budget) for bound in bounds} | {budget})
    shapes = dict.fromkeys(shape for tokens in sizes for shape in largest_shapes(tokens, limits))
    return sorted(shapes, key=lambda shape: shape.tokens)


def largest_shapes(tokens: int, limits: Limits) -> Iterator[StepShape]:
    """Yield decodes alone, then decodes with one more span that counts as short, and then with a long one."""
    yield StepShape.decoding(min(tokens, limits.max_num_seqs))
    decodes = min(tokens - 2, limits.max_num_seqs - 1)
    if tokens > 1:
        yield StepShape(decodes, 1, tokens, short_spans=decodes + 1, short_tokens=tokens, scored=range(1))
    if tokens > SHORT_SPAN:
        yield _with_long_span(decodes, tokens, cached=tokens)
    if tokens > SHORT_STEP:
        yield _with_long_span(decodes, tokens, cached=0)  # A library may have another kernel for this.


def _with_long_span(decodes: int, tokens: int, cached: int) -> StepShape:
    return StepShape(
        decodes=decodes,
        prefills=1,
        tokens=tokens,
        short_spans=decodes,
        short_tokens=decodes,
        long_pages=range(ceil_div(tokens, PAGE_SIZE)),  # A block takes no more than a step's worth of them at once.
        long_sizes=((cached, tokens - decodes),),
        scored=range(1),
    )
