"""The few step shapes that stand for all that the scheduler can send."""

from collections.abc import Iterator

from snugllm.kernels.attention.splits import MOST_TOKENS
from snugllm.kernels.launch import SIZE_CLASSES
from snugllm.spec.libraries import Libraries
from snugllm.spec.limits import Limits
from snugllm.spec.placement import Offload
from snugllm.spec.sizes import ceil_div
from snugllm.spec.step import PAGE_SIZE, SHORT_SPAN, SHORT_STEP, StepShape


def covering_shapes(limits: Limits, offload: Offload | None, libraries: Libraries) -> tuple[StepShape, ...]:
    """The largest steps of each size class, smallest first. They reach every launch and the peak."""
    budget = limits.max_num_batched_tokens
    classes = {bound for bound in SIZE_CLASSES if bound < budget}
    classes.update(peak_sizes(limits, offload, libraries))
    shapes = [shape for tokens in sorted(classes) for shape in largest_shapes(tokens, limits)]
    if libraries.decode:
        # The library takes a step's first MOST_TOKENS short tokens. The rest go to Triton, in their own size class.
        overflows = (MOST_TOKENS + bound for bound in SIZE_CLASSES if bound < MOST_TOKENS)
        shapes += [_all_short(tokens, limits) for tokens in overflows if tokens < budget]
    return tuple(sorted(dict.fromkeys(shapes), key=lambda shape: shape.tokens))


def peak_sizes(limits: Limits, offload: Offload | None, libraries: Libraries) -> list[int]:
    """The tokens in the largest step, and in the largest of each kind that is computed another way."""
    budget = limits.max_num_batched_tokens
    sizes = [budget]
    if offload and 1 < offload.stream_threshold <= budget:  # It gives the experts in host memory to the CPU.
        sizes.append(offload.stream_threshold - 1)
    if libraries.prefill and budget > SHORT_STEP:  # Its prompts go to Triton, which needs other scratch.
        sizes.append(SHORT_STEP)
    return sizes


def largest_shapes(tokens: int, limits: Limits) -> Iterator[StepShape]:
    """Decodes alone, then with one more span that counts as short, and then as long."""
    yield StepShape.decoding(min(tokens, limits.max_num_seqs))
    if tokens > 1:
        yield _all_short(tokens, limits)
    if tokens > SHORT_SPAN:
        yield _one_long_span(tokens, limits, cached=tokens)  # as many keys as latent attention expands at once
    if tokens > SHORT_STEP:
        yield _one_long_span(tokens, limits, cached=0)  # A library may have another kernel for this.


def _all_short(tokens: int, limits: Limits) -> StepShape:
    decodes = _decodes_beside_a_prompt(tokens, limits)
    return StepShape(decodes, prefills=1, tokens=tokens, short_spans=decodes + 1, short_tokens=tokens, scored=range(1))


def _one_long_span(tokens: int, limits: Limits, cached: int) -> StepShape:
    decodes = _decodes_beside_a_prompt(tokens, limits)
    return StepShape(
        decodes,
        prefills=1,
        tokens=tokens,
        short_spans=decodes,
        short_tokens=decodes,
        long_pages=range(ceil_div(tokens, PAGE_SIZE)),
        long_sizes=((cached, tokens - decodes),),
        scored=range(1),
    )


def _decodes_beside_a_prompt(tokens: int, limits: Limits) -> int:
    return min(tokens - 2, limits.max_num_seqs - 1)
