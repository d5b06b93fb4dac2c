"""A trial times the tiles of one launch, inside the operations that make that launch."""

import logging
import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from snugllm.cli.bench.replays import microseconds
from snugllm.cli.tune.rehearsal import Rehearsed
from snugllm.kernels.backend import TRITON
from snugllm.kernels.launch import Launch, Tile
from snugllm.planner.tracer import LaunchRecorder
from snugllm.spec.machine import Gpu

logger = logging.getLogger(__name__)

_TOLERANCE = 2e-2  # Another order of sums rounds some fp8 activations the other way.


@dataclass(frozen=True)
class _TrialLauncher:
    """This runs each launch with the tile that it is given."""

    gpu: Gpu
    tiles: Mapping[str, Tile]  # by `Launch.key`

    def __call__(self, launch: Launch) -> None:
        launch.start(self.tiles[launch.key])


@dataclass
class Trial:
    """A trial is a launch, with one operation that makes it from each of the rehearsed steps."""

    launch: Launch
    samples: dict[int, Rehearsed] = field(default_factory=dict)  # by step

    def cost(self, gpu: Gpu, tiles: Mapping[str, Tile], tile: Tile) -> float:
        """Time the operations with `tile`, while other launches keep their `tiles`. Return the geometric mean, in µs.

        A compiler can err, so a tile that changes a result costs infinity.
        """
        known = _TrialLauncher(gpu, tiles)
        tried = _TrialLauncher(gpu, {**tiles, self.launch.key: tile})
        times = []
        for sample in self.samples.values():
            expected = _result(sample, known)
            actual = _result(sample, tried)
            agrees = (actual - expected).norm() <= _TOLERANCE * expected.norm()  # which is false for NaN
            if not agrees:
                logger.warning(
                    f"Kernel {self.launch.name} gives another result with {dict(tile)}, which is passed over."
                )
                return math.inf
            out = sample.operation.output()
            times.append(microseconds(partial(TRITON.run, sample.operation, out, tried)))
        return statistics.geometric_mean(times)


def _result(sample: Rehearsed, launcher: _TrialLauncher) -> Tensor:
    """Run an operation, and return a copy of its result. It may add to its output, so that starts as zeros."""
    sample.restore()
    out: Tensor = sample.operation.output().zero_()
    TRITON.run(sample.operation, out, launcher)
    return out.float().clone()


def trials(samples: Iterable[Rehearsed], gpu: Gpu) -> dict[str, Trial]:
    """Return a trial for each launch that has choices, by `Launch.key`."""
    found: dict[str, Trial] = {}
    for sample in samples:
        recorder = LaunchRecorder(gpu, keep=True)
        TRITON.run(sample.operation, sample.operation.output(), recorder)
        for key, launch in recorder.launches.items():
            if launch.choices:
                trial = found.setdefault(key, Trial(launch))
                trial.samples.setdefault(sample.step, sample)
    return found
