"""Timing one launch's tiles, inside the operations that make it."""

import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from snugllm.cli.bench.replays import microseconds
from snugllm.cli.tune.rehearsal import Sample
from snugllm.kernels.backend import TRITON
from snugllm.kernels.launch import Launch, Tile
from snugllm.planner.trace import LaunchRecorder
from snugllm.spec.machine import Gpu
from snugllm.system.console import warn

_TOLERANCE = 2e-2  # Another order of sums rounds some fp8 activations the other way.


@dataclass(frozen=True)
class _Launcher:
    gpu: Gpu
    tiles: Mapping[str, Tile]

    def __call__(self, launch: Launch) -> None:
        launch.start(self.tiles[launch.key])


@dataclass
class Trial:
    launch: Launch
    samples: dict[int, Sample] = field(default_factory=dict)  # by step

    def cost(self, gpu: Gpu, tiles: Mapping[str, Tile], tile: Tile) -> float:
        """The geometric mean, in µs, where other launches keep their `tiles`. A compiler can err, so results count."""
        known, tried = _Launcher(gpu, tiles), _Launcher(gpu, {**tiles, self.launch.key: tile})
        times = []
        for sample in self.samples.values():
            sample.restore()
            expected, actual = _result(sample, known), _result(sample, tried)
            if not (actual - expected).norm() <= _TOLERANCE * expected.norm():
                warn(f"Kernel {self.launch.name} gives another result with {dict(tile)}, which is passed over.")
                return math.inf
            times.append(microseconds(partial(TRITON.run, sample.operation, sample.operation.output(), tried)))
        return statistics.geometric_mean(times)


def _result(sample: Sample, launcher: _Launcher) -> Tensor:
    """An operation may add to its output, so that starts as zeros."""
    out: Tensor = sample.operation.output().zero_()
    TRITON.run(sample.operation, out, launcher)
    return out.float().clone()


def trials(samples: Iterable[Sample], gpu: Gpu) -> dict[str, Trial]:
    """By `Launch.key`, for the launches that have choices."""
    found: dict[str, Trial] = {}
    for sample in samples:
        TRITON.run(sample.operation, sample.operation.output(), recorder := LaunchRecorder(gpu, keep=True))
        for key, launch in recorder.launches.items():
            if launch.choices:
                found.setdefault(key, Trial(launch)).samples.setdefault(sample.step, sample)
    return found
