"""`snug tune` tunes each launch of a model, and stores the winners as they are found."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch

from snugllm.cli.tune.rehearsal import rehearse
from snugllm.cli.tune.search import descend
from snugllm.cli.tune.trials import trials
from snugllm.engine.startup.presence import uses_gpu
from snugllm.engine.startup.sequence import Startup
from snugllm.kernels.launch import Tile
from snugllm.planner.plan import Plan, PlannedLaunch
from snugllm.planner.survey import stand_ins
from snugllm.planner.tiles import choose_tile, good_tiles
from snugllm.planner.winners import store_winners
from snugllm.spec.errors import BadInputError
from snugllm.spec.options import Options
from snugllm.spec.placement import Shard
from snugllm.system.console import progress_bar


class Tuned(NamedTuple):
    default: PlannedLaunch
    winner: Tile | None  # None if the default is as fast
    speed_up: float  # of the whole operation


@torch.inference_mode()
def tune(model: str, options: Options) -> dict[str, Tuned]:
    """Tune each launch of the model, and return the results by `Launch.key`."""
    if not uses_gpu(options.device):
        raise BadInputError("Tiles are timed on a GPU, and the model would run on the CPU, which has none to tune.")
    plan = Startup(model, options).plan
    plan.require_fit()
    tuned: dict[str, Tuned] = {}
    for shard in dict.fromkeys(stand_ins(plan.model, plan.placement)):
        tuned |= _tune_rank(plan, shard, done=set(tuned))
    return tuned


def _tune_rank(plan: Plan, shard: Shard, done: set[str]) -> Iterator[tuple[str, Tuned]]:
    gpu = plan.gpu
    assert gpu
    tiles = {key: launch.tile for key, launch in plan.launches.items()}
    found = trials(rehearse(plan, shard.rank, torch.device("cuda")), gpu)
    todo = {key: trial for key, trial in found.items() if key not in done}
    store_winners(gpu, {})  # A cache that cannot be written shows before the wait.
    with progress_bar("Timing tiles", len(todo)) as advance:
        for key, trial in todo.items():
            default = choose_tile(trial.launch, gpu)
            assert isinstance(default, PlannedLaunch)
            usable = partial(good_tiles, trial.launch, gpu=gpu)
            cost = partial(trial.cost, gpu, tiles)
            tiles[key], speed_up = descend(default.tile, trial.launch.choices, usable, cost)
            winner = None if tiles[key] == default.tile else tiles[key]
            store_winners(gpu, {key: winner})
            yield key, Tuned(default, winner, speed_up)
            advance(1)
