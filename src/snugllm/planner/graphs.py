"""A step gets a CUDA graph if the GPU would finish it before the host had launched it."""

from dataclasses import dataclass

from snugllm.model.hints import Hints
from snugllm.spec.limits import Limits
from snugllm.spec.machine import Gpu
from snugllm.spec.placement import Placement
from snugllm.spec.step import SHORT_STEP, Step, StepShape, padded_sizes

_MOST_MIXED_DECODES = 16
_MOST_MIXED_PREFILLS = 4
_FEWEST_PROMPT_TOKENS = 16


@dataclass(frozen=True)
class Graphs:
    """Both lists ascend. A step is padded up to the first shape that has room for it."""

    sizes: tuple[int, ...] = ()  # of steps that only decode
    mixed: tuple[StepShape, ...] = ()  # with places for a few decodes, and behind them for a few short prompts
    most_long_pages: int | None = None  # beyond which a mixed step is faster without a graph

    @property
    def shapes(self) -> tuple[StepShape, ...]:
        return tuple(StepShape.decoding(size) for size in self.sizes) + self.mixed

    def holding(self, step: Step) -> StepShape | None:
        """Return the shape of the graph that a step replays, if any does."""
        shape = step.shape
        if not shape.prefills:
            sizes = [size for size in self.sizes if size >= shape.decodes]
            return StepShape.decoding(sizes[0]) if sizes else None
        # Scores are read by a token's place in the step, which padding between decodes and prompts would move.
        if step.scores:
            return None
        if self.most_long_pages is not None and len(shape.long_pages) > self.most_long_pages:
            return None
        return next((graph for graph in self.mixed if _has_room(graph, shape)), None)


def _has_room(graph: StepShape, shape: StepShape) -> bool:
    tokens = graph.decodes + shape.tokens - shape.decodes
    return shape.decodes <= graph.decodes and shape.prefills <= graph.prefills and tokens <= graph.tokens


def plan_graphs(limits: Limits, placement: Placement, gpu: Gpu | None, role: str, hints: Hints) -> Graphs:
    if gpu is None or placement.shares_gpus or role == "prefill":
        return Graphs()
    sizes = padded_sizes(limits.max_num_seqs)
    if role == "decode" or not hints.prompts_in_graphs:  # A decode node seldom meets a prompt.
        return Graphs(sizes)
    prefills = max(1, min(_MOST_MIXED_PREFILLS, limits.max_num_seqs // 4))
    decodes = min(_MOST_MIXED_DECODES, limits.max_num_seqs - prefills)
    mixed = tuple(
        StepShape(decodes, prefills, tokens, short_spans=decodes + prefills, short_tokens=tokens, padded=True)
        for tokens in padded_sizes(min(SHORT_STEP, limits.max_num_batched_tokens))
        if tokens >= decodes + _FEWEST_PROMPT_TOKENS
    )
    return Graphs(sizes, mixed, hints.most_graphed_pages)
