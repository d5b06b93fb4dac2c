"""The step shapes that have a CUDA graph, and which of them holds a step."""

from dataclasses import dataclass

from snugllm.spec.step import Step, StepShape


@dataclass(frozen=True)
class Graphs:
    """Both lists ascend. A step is padded up to the first shape that has room for it."""

    sizes: tuple[int, ...] = ()  # of steps that only decode
    mixed: tuple[StepShape, ...] = ()  # with places for a few decodes, and behind them for a few short prompts
    most_long_pages: int | None = None  # beyond which a mixed step is faster without a graph

    @property
    def shapes(self) -> tuple[StepShape, ...]:
        return (*map(StepShape.decoding, self.sizes), *self.mixed)

    def holding(self, step: Step) -> StepShape | None:
        shape = step.shape
        if not shape.prefills:
            return next((StepShape.decoding(size) for size in self.sizes if size >= shape.decodes), None)
        # Scores are read by a token's place in the step, which padding between decodes and prompts would move.
        if step.scores or (self.most_long_pages is not None and len(shape.long_pages) > self.most_long_pages):
            return None
        return next((graph for graph in self.mixed if _has_room(graph, shape)), None)


def padded_sizes(most: int) -> tuple[int, ...]:
    """1, 2, 3, 4, 6, 8, 12 and so on: padding adds less than half."""
    sizes = {base << shift for base in (1, 3) for shift in range(most.bit_length())}
    return (*sorted(size for size in sizes if size < most), most)


def _has_room(graph: StepShape, shape: StepShape) -> bool:
    tokens = graph.decodes + shape.tokens - shape.decodes
    return shape.decodes <= graph.decodes and shape.prefills <= graph.prefills and tokens <= graph.tokens
