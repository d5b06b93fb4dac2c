"""A model's architecture, in the same terms for every family."""

import math
from dataclasses import dataclass, replace

from snugllm.spec.formats import ITEM_SIZE, DType, WeightFormat


@dataclass(frozen=True)
class AttentionSpec:
    """Grouped-query attention with rotary positions."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    bias: bool = False
    qk_norm: bool = False

    def page_shape(self, page_size: int) -> tuple[int, ...]:
        """Keys, then values. This is FlashInfer's NHD layout."""
        return (2, page_size, self.kv_heads, self.head_dim)


@dataclass(frozen=True)
class MlpSpec:
    width: int
    bias: bool = False


@dataclass(frozen=True)
class MoeNames:
    """The names that checkpoints give an expert layer's tensors, relative to its transformer layer."""

    router: tuple[str, ...]
    gate_up: tuple[str, ...]  # all experts in one tensor
    down: tuple[str, ...]
    expert: str = "mlp.experts.{}"  # or else each has its own gate_proj, up_proj and down_proj


@dataclass(frozen=True)
class MoeSpec:
    experts: int
    top_k: int
    width: int
    renormalise: bool  # whether the chosen experts' probabilities are scaled to sum to 1
    names: MoeNames


@dataclass(frozen=True)
class LayerSpec:
    attention: AttentionSpec
    mlp: MlpSpec | MoeSpec


@dataclass(frozen=True)
class ModelSpec:
    family: str
    dtype: DType  # of activations and the KV cache
    stored_dtype: DType  # of the checkpoint
    weight_format: WeightFormat
    vocab_size: int
    hidden_size: int
    max_positions: int
    norm_eps: float
    rope_theta: float
    rotary_dim: int
    tied_embeddings: bool
    layers: tuple[LayerSpec, ...]
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0

    def running_in(self, dtype: DType) -> "ModelSpec":
        return replace(self, dtype=dtype, weight_format=WeightFormat.unquantised(dtype))

    def page_bytes(self, page_size: int) -> int:
        """What one page of the KV cache takes over all layers."""
        elements = sum(math.prod(layer.attention.page_shape(page_size)) for layer in self.layers)
        return elements * ITEM_SIZE[self.dtype]
