"""A peer's random weights are drawn as those of Snug's --load-format dummy are, which keeps routing spread."""

import math

import torch
from torch import Tensor

_DEVIATION = 0.01  # of the weights of a matmul
_FP8_DEVIATION = 32.0  # of the values, before their scale
_FP4_DEVIATION = 2.9  # of random 4-bit floats
_INT4_DEVIATION = 4.6  # of random odd nibbles

DRAFTERS_MLP_GAIN = 100
"""A drafter's MLP outweighs its residual. Else a row's drafts would be one token, and would share their experts."""


@torch.no_grad()
def draw_weights(model: torch.nn.Module) -> None:
    is_drafter = "Eagle3" in type(model).__name__
    if is_drafter:
        model.has_own_lm_head = True  # Else vLLM would give it the model's head, which is larger and so slower.
    for name, parameter in model.named_parameters():
        _draw(name, parameter.data)
        if is_drafter and "down_proj" in name:
            parameter.data.mul_(DRAFTERS_MLP_GAIN)


def _draw(name: str, tensor: Tensor) -> None:
    if "norm" in name:
        tensor.fill_(1)
    elif tensor.dtype == torch.uint8 and name.endswith("_scale"):  # MXFP4's exponents
        tensor.fill_(127 + round(math.log2(_DEVIATION / _FP4_DEVIATION)))
    elif tensor.dtype == torch.uint8:
        tensor.random_(0, 256)
    elif name.endswith("_packed"):  # Odd nibbles are centred on the zero point, which is 8.
        tensor.view(torch.uint8).random_(0, 256).bitwise_or_(0x11)
    elif name.endswith("weight_scale_inv"):
        tensor.fill_(_DEVIATION / _FP8_DEVIATION)
    elif name.endswith("weight_scale"):
        tensor.fill_(_DEVIATION / _INT4_DEVIATION)
    elif name.endswith("_scale"):  # of the KV cache
        tensor.fill_(1)
    elif tensor.dtype == torch.float8_e4m3fn:
        tensor.copy_(torch.empty_like(tensor, dtype=torch.bfloat16).normal_(0, _FP8_DEVIATION))
    elif "embed" in name:
        tensor.normal_(0, 4)
    elif name.endswith(("lm_head.weight", "mlp.gate.weight", "mlp.router.weight")):
        tensor.normal_(0, 2 * _DEVIATION)
    elif tensor.is_floating_point():
        tensor.normal_(0, _DEVIATION)
