"""The loop of each rank but the first, which does as it is told."""

from collections.abc import Sequence
from typing import NoReturn

import torch

from snugllm.engine.ranks.membership import FollowingRank
from snugllm.engine.runner.base import Runner
from snugllm.engine.transfer.puller import Puller
from snugllm.spec.commands import Run
from snugllm.spec.handover import Pull


@torch.inference_mode()
def follow(runner: Runner, leader: FollowingRank, lanes: Sequence[Puller]) -> NoReturn:
    """Until `leader` ends the process."""
    with leader.together():
        while True:
            match leader.receive():
                case Run(step):
                    runner.follow(step)
                case Pull() as pull:
                    lanes[pull.source.peer].start(pull, leader.answer)
