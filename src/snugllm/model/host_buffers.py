"""Each step's copies to and from the device have their other ends here."""

from torch import Tensor

from snugllm.model.inputs import Inputs
from snugllm.model.memory.arena import Arena
from snugllm.model.sampler import Sampler
from snugllm.model.slots import Slots


class HostBuffers:
    """They are pinned where there is a GPU, and each is like one of the program's tensors."""

    def __init__(self, arena: Arena, inputs: Inputs[Tensor], sampler: Sampler, slots: Slots) -> None:
        def like(tensor: Tensor, *copies: int) -> Tensor:
            return arena.take("staging", (*copies, *tensor.shape), tensor.dtype).zero_()

        self.inputs = like(inputs.buffer)
        self.drafts = like(slots.drafts)
        self.mask_and_bias_rows = like(sampler.mask_and_bias_rows)
        self.masks_and_biases = like(sampler.masks_and_biases)
        # There is one of each for the step that the host is reading, and one for the step in flight.
        self.settings = like(sampler.settings, 2)
        self.outcomes = like(slots.outcomes, 2)
        self.scores = like(sampler.scores, 2)
