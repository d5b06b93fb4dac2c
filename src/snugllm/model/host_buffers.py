"""Each step's copies to and from the device have their other ends here."""

import torch
from torch import Tensor

from snugllm.model.memory.arena import Arena


class HostBuffers:
    """They are pinned where there is a GPU, and each is like one of the program's tensors."""

    def __init__(self, arena: Arena, *, inputs: Tensor, masks_and_biases: Tensor, scores: Tensor, slots: int) -> None:
        self.inputs = arena.take("staging", inputs.shape, inputs.dtype).zero_()
        self.masks_and_biases = arena.take("staging", masks_and_biases.shape, masks_and_biases.dtype).zero_()
        # There is one of each for the step that the host is reading, and one for the step in flight.
        self.tokens = arena.take("staging", (2, slots), torch.int64)
        self.scores = arena.take("staging", (2, *scores.shape), scores.dtype)
