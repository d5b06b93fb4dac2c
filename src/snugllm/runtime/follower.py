"""The loop of each rank but the first, which does as it is told."""

from collections.abc import Sequence
from typing import NoReturn

import torch

from snugllm.runtime.ranks import Leader
from snugllm.runtime.runner import Runner
from snugllm.spec.commands import Run
from snugllm.spec.handover import Pull
from snugllm.transfer.lane import Lane


@torch.inference_mode()
def follow(runner: Runner, leader: Leader, lanes: Sequence[Lane]) -> NoReturn:
    """Until `leader` ends the process."""
    with leader.together():
        while True:
            match leader.receive():
                case Run(step):
                    runner.follow(step)
                case Pull() as pull:
                    lanes[pull.source.peer].start(pull, leader.answer)
