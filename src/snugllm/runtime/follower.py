"""The loop of each rank but the first, which does as it is told."""

from typing import NoReturn

import torch

from snugllm.runtime.ranks import Leader
from snugllm.runtime.runner import Runner
from snugllm.spec.commands import Run


@torch.inference_mode()
def follow(runner: Runner, leader: Leader) -> NoReturn:
    """Until `leader` ends the process."""
    with leader.together():
        while True:
            match leader.receive():
                case Run(step):
                    runner.follow(step)
