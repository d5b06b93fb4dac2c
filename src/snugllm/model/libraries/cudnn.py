"""This is cuDNN's attention, through PyTorch. That reads no pages, and so takes no decodes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from snugllm.kernels.attention.ragged import RaggedAttention
from snugllm.kernels.attention.softmax import LOG2_E
from snugllm.kernels.backend import Target
from snugllm.kernels.launch import Launcher
from snugllm.model.libraries.library import LibrarySetting, RaggedLibrary
from snugllm.spec.errors import OffPlanError
from snugllm.spec.sizes import MIB, round_up

_LEAST_MULTIPLE = 1024
_MOST_PLANS = 8
_WORKSPACE = MIB  # that PyTorch takes for a call, at most
_DATA_CENTRE_BLACKWELL = ("sm_100", "sm_103")
_DEEPSEEK_WIDTHS = (192, 128)  # of keys, and of values


class CudnnRagged(RaggedLibrary):
    """cuDNN compiles a plan for each length, so it gets only a few lengths, which start-up builds."""

    name = "cudnn"

    def __init__(self, setting: LibrarySetting) -> None:
        super().__init__(setting)
        self._longest = setting.limits.max_num_batched_tokens
        self.multiple = round_up(max(self._longest // _MOST_PLANS, 1), _LEAST_MULTIPLE)
        self._built: set[Any] = set()

    def obstacle(self) -> str | None:
        """These are the limits of PyTorch's `check_cudnn_tensor_shapes`."""
        arch = self.setting.gpu.arch
        widths = (self.sizes.key_dim, self.sizes.value_dim)
        if arch in _DATA_CENTRE_BLACKWELL and widths == _DEEPSEEK_WIDTHS:
            return None
        widest = 256 if arch == "sm_90" else 128
        if any(width % 8 or width > widest for width in widths):
            return f"its heads are multiples of 8 and at most {widest} wide on {arch}"
        return None

    def drawback(self) -> str:
        return "it takes only a few lengths, and its plans serve only the thread that built them"

    def build(self) -> None:
        sizes = self.sizes
        zeros = self.setting.zeros
        value_pitch = sizes.value_dim
        if sizes.latent:  # There, a value follows the part of its key that has no position.
            _, rope = sizes.latent
            value_pitch += sizes.key_dim - rope
        queries = zeros(self._longest, sizes.heads, sizes.key_dim)
        keys = zeros(self._longest, sizes.kv_heads, sizes.key_dim)
        values = zeros(self._longest, sizes.kv_heads, value_pitch)[..., -sizes.value_dim :]
        for length in range(self.multiple, self._longest + 1, self.multiple):
            qkv = [queries[:length], keys[:length], values[:length]]
            self._built.add(_plan_key(qkv))
            self._attend(qkv)

    def run(self, operation: RaggedAttention, out: Tensor, launcher: Launcher) -> None:
        for tokens in operation.ragged_parts:
            qkv = [operation.queries[tokens], operation.keys[tokens], operation.values[tokens]]
            if _plan_key(qkv) not in self._built:
                raise OffPlanError(f"cuDNN has no plan for {_plan_key(qkv)}")
            out[tokens], lse = self._attend(qkv)
            torch.mul(lse, LOG2_E, out=operation.lse[tokens])

    def scratch(self, operation: RaggedAttention, target: Target) -> int:
        return operation.into.nbytes + operation.lse.nbytes + _WORKSPACE

    def _attend(self, qkv: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the result and its log-sum-exp, which the public function does not give."""
        queries, keys, values = (each[None].transpose(1, 2) for each in qkv)
        out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
            queries, keys, values, attn_bias=None, compute_log_sumexp=True, is_causal=True, scale=self.sizes.scale
        )
        return out[0].transpose(0, 1), lse.reshape(self.sizes.heads, -1).T


def _plan_key(qkv: Sequence[Tensor]) -> tuple[Any, ...]:
    return tuple((tuple(each.shape), each.stride()) for each in qkv)
