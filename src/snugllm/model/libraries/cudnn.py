"""cuDNN's attention, through PyTorch. That reads no pages, and so takes no decodes."""

from typing import Any

import torch
from torch import Tensor

from snugllm.kernels.attention.ragged import RaggedAttention
from snugllm.kernels.attention.softmax import LOG2_E
from snugllm.model.libraries.kernel import HeadSizes, RaggedKernel, Setting
from snugllm.spec.errors import OffPlanError
from snugllm.spec.machine import Gpu
from snugllm.spec.model import LatentSpec, ModelSpec
from snugllm.spec.sizes import MIB, round_up

_LEAST_GRANULE, _MOST_PLANS = 1024, 8
_WORKSPACE = MIB  # that PyTorch takes for a call, at most
_DATA_CENTRE_BLACKWELL = ("sm_100", "sm_103")
_DEEPSEEK_WIDTHS = (192, 128)  # of keys, and of values


class Squares(RaggedKernel):
    """cuDNN compiles a plan for each length, so it gets only a few lengths, which start-up builds."""

    library = "cudnn"

    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self._longest = setting.limits.max_num_batched_tokens
        self.granule = round_up(max(self._longest // _MOST_PLANS, 1), _LEAST_GRANULE)
        self._built: set[Any] = set()

    @classmethod
    def refusal(cls, model: ModelSpec, spec: Any, gpu: Gpu) -> str | None:
        """These are the limits of PyTorch's `check_cudnn_tensor_shapes`."""
        widths = HeadSizes.of(spec)[2:]
        if gpu.arch in _DATA_CENTRE_BLACKWELL and widths == _DEEPSEEK_WIDTHS:
            return None
        widest = 256 if gpu.arch == "sm_90" else 128
        if any(width % 8 or width > widest for width in widths):
            return f"its heads are multiples of 8 and at most {widest} wide on {gpu.arch}"
        return None

    @classmethod
    def drawback(cls, spec: Any) -> str:
        return "it takes only a few lengths, and its plans serve only the thread that built them"

    def build(self) -> None:
        (heads, kv_heads, key_dim, value_dim), spec, zeros = self.sizes, self.setting.spec, self.setting.zeros
        pitch = value_dim + (spec.nope_dim if isinstance(spec, LatentSpec) else 0)
        queries, keys = zeros(self._longest, heads, key_dim), zeros(self._longest, kv_heads, key_dim)
        values = zeros(self._longest, kv_heads, pitch)[..., -value_dim:]
        for length in range(self.granule, self._longest + 1, self.granule):
            inputs = (queries[:length], keys[:length], values[:length])
            self._built.add(_plan_key(inputs))
            self._attend(inputs)

    def run(self, operation: RaggedAttention, out: Tensor) -> None:
        for tokens in operation.squares:
            inputs = tuple(each[tokens] for each in operation.inputs)
            if _plan_key(inputs) not in self._built:
                raise OffPlanError(f"cuDNN has no plan for {_plan_key(inputs)}")
            out[tokens], lse = self._attend(inputs)
            torch.mul(lse, LOG2_E, out=operation.lse[tokens])

    def scratch(self, operation: RaggedAttention) -> int:
        return operation.into.nbytes + operation.lse.nbytes + _WORKSPACE

    def _attend(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        """The public function does not give the log-sum-exp."""
        out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
            *(each[None].transpose(1, 2) for each in inputs), None, True, is_causal=True, scale=self.setting.spec.scale
        )
        return out[0].transpose(0, 1), lse.reshape(self.sizes.heads, -1).T


def _plan_key(inputs: tuple[Tensor, ...]) -> tuple[Any, ...]:
    return tuple((tuple(each.shape), each.stride()) for each in inputs)
