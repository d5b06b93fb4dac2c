"""Each rank but the first runs this loop, and does as it is told."""

from collections.abc import Sequence
from typing import NoReturn

import torch

from snugllm.engine.ranks.membership import FollowingRank
from snugllm.engine.runner.base import Runner
from snugllm.engine.transfer.puller import Puller
from snugllm.spec.commands import RunStep
from snugllm.spec.handover import Pull


@torch.inference_mode()
def follow(runner: Runner, ranks: FollowingRank, pullers: Sequence[Puller]) -> NoReturn:
    """Carry out rank 0's commands until `ranks` ends the process."""
    with ranks.together():
        while True:
            match ranks.receive():
                case RunStep(step):
                    runner.follow(step)
                case Pull() as pull:
                    pullers[pull.peer].start(pull, ranks.answer)
