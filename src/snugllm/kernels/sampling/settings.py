"""The sampler's settings reach the device as a row of float32 for each row of logits."""

from typing import NamedTuple, Self

from torch import Tensor


class SampleSettings(NamedTuple):
    """These are the columns of the settings, in order, each as [rows, 1].

    The host fills all but the last from the fields of `Sampling` that have the same names.
    """

    temperature: Tensor
    top_k: Tensor  # 0 keeps all
    top_p: Tensor
    min_p: Tensor
    repetition_penalty: Tensor
    presence_penalty: Tensor
    frequency_penalty: Tensor
    uniform: Tensor  # the row's random number, in [0, 1)

    @classmethod
    def columns_of(cls, settings: Tensor) -> Self:
        return cls._make(settings.split(1, dim=1))
