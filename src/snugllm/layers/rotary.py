"""The table of rotary angles that all layers share."""

import torch
from torch import Tensor

from snugllm.memory.arena import Arena
from snugllm.spec.model import ModelSpec


def rotation_table(arena: Arena, model: ModelSpec, positions: int) -> Tensor:
    """[positions, rotary_dim] float32: cosines, then sines. It is computed in place."""
    frequencies = 1.0 / model.rope_theta ** (torch.arange(0, model.rotary_dim, 2).float() / model.rotary_dim)
    table = arena.take("tables", (positions, 2, len(frequencies)), torch.float32)
    table.copy_(frequencies)
    table.mul_(torch.arange(positions, device=arena.device)[:, None, None])
    table[:, 0].cos_()
    table[:, 1].sin_()
    return table.flatten(1)
