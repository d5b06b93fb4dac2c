"""Running one operation on a GPU, outside an engine."""

from dataclasses import dataclass, field

from snugllm.engine.startup.probe import probe
from snugllm.kernels.backend import Target
from snugllm.kernels.launch import Launch, Tile
from snugllm.kernels.operation import Operation, Out
from snugllm.planner.plan import PlannedLaunch
from snugllm.planner.tiles import choose_tile
from snugllm.planner.winners import load_winners
from snugllm.spec.machine import Gpu
from snugllm.spec.options import Options


@dataclass
class Unplanned:
    """Gives each operation the backend, and each launch the tile, that a plan would."""

    gpu: Gpu = field(default_factory=lambda: probe(Options(device="cuda")).gpu)
    tiles: dict[str, Tile] = field(default_factory=dict)

    def run(self, operation: Operation[Out]) -> Out:
        backend = next(each for each in operation.backends if not each.refusal(operation, Target(self.gpu)))
        backend.run(operation, out := operation.output(), self)
        return out

    def __call__(self, launch: Launch) -> None:
        if launch.key not in self.tiles:
            planned = choose_tile(launch, self.gpu, load_winners(self.gpu).get(launch.key))
            assert isinstance(planned, PlannedLaunch), planned
            self.tiles[launch.key] = planned.tile
        launch.start(self.tiles[launch.key])


def by_reference(operation: Operation[Out]) -> Out:
    operation.reference(out := operation.output())
    return out
