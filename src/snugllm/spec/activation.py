"""This names the activation of a gated MLP, which kernels take as a constant."""

import math
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, repr=False)
class Activation:
    """A gated MLP computes `function(gate) * up` between its two matmuls.

    Each backend has one definition of that, which gets both `gate` and `up`. gpt-oss's clamped SwiGLU is
    `gate * sigmoid(slope * gate) * (up + 1)`, once `gate` is at most `limit`, and `up` within it on both sides.
    DeepSeek's clamped SiLU has those limits too, and adds no 1.
    Kimi's SiTU is `cap(gate, limit) * sigmoid(gate) * cap(up, up_limit)`, where `cap(x, c)` is `c * tanh(x / c)`.
    """

    function: Literal["silu", "gelu_tanh", "clamped_silu", "clamped_swiglu", "situ"]
    slope: float = 1.0
    limit: float = math.inf
    up_limit: float = math.inf

    def __repr__(self) -> str:
        """Return the name that launch keys and Triton's cache know it by, which must tell all activations apart."""
        if self.function in ("clamped_silu", "clamped_swiglu"):
            return f"{self.function}_{self.slope}_{self.limit}"
        if self.function == "situ":
            return f"{self.function}_{self.limit}_{self.up_limit}"
        return self.function


SILU = Activation("silu")
GELU_TANH = Activation("gelu_tanh")  # transformers' gelu_pytorch_tanh
