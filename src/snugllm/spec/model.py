"""A model's architecture, in the same terms for every family."""

import math
from dataclasses import dataclass, field

from snugllm.spec.formats import ITEM_SIZE, CacheType, DType
from snugllm.spec.libraries import Libraries
from snugllm.spec.quantisation import Quantisation

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Yarn:
    """Frequencies that turn more than `fast` times in the original context are kept, and under `slow` stretched."""

    factor: float
    original_positions: int
    fast: float
    slow: float
    truncate: bool  # whether the ramp between them starts and ends at whole frequencies
    magnitude: float  # multiplies the rotary part of queries and keys
    score_gain: float  # multiplies the scores of latent attention


@dataclass(frozen=True)
class Llama3Scaling:
    """As `Yarn`, with a ramp that is linear in turns."""

    factor: float
    original_positions: int
    fast: float
    slow: float


@dataclass(frozen=True)
class RopeSpec:
    width: int  # of the part of a head that turns
    theta: float
    scaling: Yarn | Llama3Scaling | None = None


@dataclass(frozen=True)
class AttentionSpec:
    """Grouped-query attention."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: RopeSpec
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: bool = False

    def page_shape(self, page_size: int) -> tuple[int, ...]:
        """Keys, then values. This is FlashInfer's NHD layout."""
        return (2, page_size, self.kv_heads, self.head_dim)


@dataclass(frozen=True)
class LatentSpec:
    """Multi-head latent attention: keys and values are linear in one small latent a token."""

    heads: int
    query_rank: int | None  # None where queries come straight from the hidden state
    rank: int
    nope_dim: int  # the part of a query or key head that has no position
    value_dim: int
    scale: float
    rope: RopeSpec
    interleaved: bool  # whether a rotary pair is two neighbours
    bias: bool
    # The epsilon of the two latents' norms. modeling_deepseek.py, which DeepSeek and Kimi publish with their weights,
    # leaves q_a_layernorm and kv_a_layernorm at this default, even where rms_norm_eps is 1e-5, as in Kimi-K2.5.
    norm_eps: float = 1e-6

    def page_shape(self, page_size: int) -> tuple[int, ...]:
        """Each token's latent, then its rotary key."""
        return (page_size, self.rank + self.rope.width)


@dataclass(frozen=True)
class MlpSpec:
    width: int
    bias: bool = False


@dataclass(frozen=True)
class RouterSpec:
    top_k: int
    renormalise: bool  # whether the chosen experts' scores are scaled to sum to 1
    scale: float = 1.0  # and then by this
    sigmoid: bool = False  # Else scores are a softmax. Sigmoids come with a correction bias.
    groups: int = 1
    top_groups: int = 1  # Experts come from this many groups, ranked by their best softmax or two best sigmoids.


@dataclass(frozen=True)
class MoeNames:
    """The names that checkpoints give an expert layer's tensors, relative to its transformer layer."""

    router: tuple[str, ...] = ("mlp.gate.weight",)
    gate_up: tuple[str, ...] = ("mlp.experts.gate_up_proj",)  # all experts in one tensor
    down: tuple[str, ...] = ("mlp.experts.down_proj",)
    expert: str = "mlp.experts.{}"  # or else each has its own three projections
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class MoeSpec:
    experts: int
    width: int
    router: RouterSpec
    names: MoeNames = MoeNames()
    shared: MlpSpec | None = None  # experts that every token uses, side by side

    @property
    def chosen(self) -> float:
        """The share of the experts that one token takes."""
        return self.router.top_k / self.experts


@dataclass(frozen=True)
class LayerSpec:
    attention: AttentionSpec | LatentSpec
    mlp: MlpSpec | MoeSpec


@dataclass(frozen=True)
class ModelSpec:
    family: str
    dtype: DType  # of activations, and of weights that are not quantised
    cache_dtype: CacheType
    vocab_size: int
    hidden_size: int
    max_positions: int
    norm_eps: float
    tied_embeddings: bool
    layers: tuple[LayerSpec, ...]
    quantisation: Quantisation = field(default_factory=Quantisation)
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    renamed: tuple[tuple[str, str], ...] = ()  # starts of the checkpoint's names, and what the decoder calls them
    skipped: tuple[str, ...] = ()  # starts of the names of tensors that generating text does not need
    libraries: Libraries = field(default_factory=Libraries)

    @property
    def moe(self) -> MoeSpec | None:
        """What its layers of experts have in common."""
        return next((layer.mlp for layer in self.layers if isinstance(layer.mlp, MoeSpec)), None)

    def own_name(self, stored: str) -> str:
        """What the decoder calls a checkpoint's tensor."""
        return next((new + stored.removeprefix(old) for old, new in self.renamed if stored.startswith(old)), stored)

    def page_bytes(self, page_size: int) -> int:
        """What one page of the KV cache takes over all layers."""
        elements = sum(math.prod(layer.attention.page_shape(page_size)) for layer in self.layers)
        return elements * ITEM_SIZE[self.cache_dtype]
