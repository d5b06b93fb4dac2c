"""Stands in for SGLang's compiled kernels, where they are built for another PyTorch.

`moe_align_block_size`, `moe_sum_reduce` and `is_arch_support_pdl` go to their twins in `sglang.kernels`, and `rmsnorm`
and `fused_add_rmsnorm` to FlashInfer's. Any other name can be imported, and raises when it is called.
"""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor


def moe_align_block_size(*args: Any) -> None:
    from sglang.kernels.ops.moe import moe_align

    moe_align.moe_align_block_size(*args)


def moe_sum_reduce(results: Tensor, out: Tensor, scale: float) -> None:
    from sglang.kernels.ops.moe.moe_topk_sum import moe_topk_sum

    assert scale == 1
    moe_topk_sum(results, out)


def rmsnorm(*args: Any) -> Tensor:
    from flashinfer import norm

    return norm.rmsnorm(*args)


def fused_add_rmsnorm(*args: Any) -> None:
    from flashinfer import norm

    norm.fused_add_rmsnorm(*args)


def is_arch_support_pdl() -> bool:
    from sglang.kernels.jit import utils

    return utils.is_arch_support_pdl()


def __getattr__(name: str) -> Callable[..., NoReturn]:
    def missing(*_: object, **__: object) -> NoReturn:
        raise NotImplementedError(f"The stand-in for sgl_kernel has no {name}.")

    if name.startswith("__"):
        raise AttributeError(name)
    return missing


# It stands in for these submodules too.
sys.modules.update({f"{__name__}.{name}": sys.modules[__name__] for name in ("kvcacheio", "quantization", "utils")})
