"""The table of rotary angles that layers share."""

import math

import torch
from torch import Tensor

from snugllm.model.memory.arena import Arena
from snugllm.spec.model import Llama3Scaling, RopeSpec, Yarn


def rotation_table(arena: Arena, rope: RopeSpec, positions: int) -> Tensor:
    """[positions, width] float32: cosines, then sines. It is computed in place."""
    table = arena.take("tables", (positions, 2, rope.width // 2), torch.float32)
    table.copy_(_frequencies(rope))
    table.mul_(torch.arange(positions, device=arena.device)[:, None, None])
    table[:, 0].cos_()
    table[:, 1].sin_()
    if isinstance(rope.scaling, Yarn):
        table.mul_(rope.scaling.magnitude)
    return table.flatten(1)


def _frequencies(rope: RopeSpec) -> Tensor:
    """Scaling keeps the fast ones, divides the slow ones by its factor, and blends those between."""
    frequencies: Tensor = 1.0 / rope.theta ** (torch.arange(0, rope.width, 2).float() / rope.width)
    match scaling := rope.scaling:
        case None:
            return frequencies
        case Llama3Scaling():
            turns = frequencies * scaling.original_positions / math.tau
            stretched = (scaling.fast - turns) / (scaling.fast - scaling.slow)
        case Yarn():
            first, last = (
                rope.width / 2 * math.log(scaling.original_positions / (turns * math.tau), rope.theta)
                for turns in (scaling.fast, scaling.slow)
            )
            if scaling.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, rope.width - 1)
            stretched = (torch.arange(len(frequencies)) - first) / (last - first or 0.001)
    return frequencies.lerp(frequencies / scaling.factor, stretched.clamp(0, 1))
