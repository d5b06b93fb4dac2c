"""This names the activation of a gated MLP, which kernels take as a constant."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, repr=False)
class Activation:
    """A gated MLP computes `function(gate) * up` between its two matmuls.

    Each backend has one definition of that, which gets both `gate` and `up`. So a variant that clamps or shifts them
    is a further field here.
    """

    function: Literal["silu", "gelu_tanh"]

    def __repr__(self) -> str:
        """Return the name that launch keys and Triton's cache know it by, which must tell all activations apart."""
        return self.function


SILU = Activation("silu")
GELU_TANH = Activation("gelu_tanh")  # transformers' gelu_pytorch_tanh
