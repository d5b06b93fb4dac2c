"""These read the config fields of dense MLPs and of experts. Defaults are those of transformers."""

from collections.abc import Callable

from snugllm.checkpoint.config import Config
from snugllm.model.blocks.mlp import MlpSpec
from snugllm.model.blocks.moe import MoeNames, MoeSpec
from snugllm.spec.activation import GELU_TANH, SILU, Activation
from snugllm.spec.routing import RouterSpec

MOST_EXPERTS = 4096
_ACTIVATIONS = {"silu": SILU, "swish": SILU, "gelu_pytorch_tanh": GELU_TANH}


def read_mlp(config: Config, module: str, *, bias: bool = False) -> MlpSpec:
    return MlpSpec(module, width=config.count("intermediate_size"), bias=bias, activation=_read_activation(config))


def read_moe(config: Config, names: MoeNames, *, width_field: str, renormalise: bool) -> MoeSpec:
    """Read experts that a softmax chooses among."""
    experts = config.count(config.spelling("n_routed_experts", "num_experts", "num_local_experts"), most=MOST_EXPERTS)
    return MoeSpec(
        experts=experts,
        width=config.count(width_field),
        router=RouterSpec(top_k=config.count("num_experts_per_tok", most=experts), renormalise=renormalise),
        names=names,
        activation=_read_activation(config),
    )


def read_feed_forward(config: Config, moe: MoeSpec) -> Callable[[int], MlpSpec | MoeSpec]:
    """Return what gives a layer's second block in Qwen's configs, where some layers may have an MLP for experts."""
    dense_layers = config.get("mlp_only_layers", list[int], [])
    sparse_step = config.count("decoder_sparse_step", 1)

    def feed_forward(index: int) -> MlpSpec | MoeSpec:
        is_dense = index in dense_layers or (index + 1) % sparse_step != 0
        return read_mlp(config, "mlp") if is_dense else moe

    return feed_forward


def require_routing(config: Config, scoring: str, methods: tuple[str, ...]) -> None:
    """Refuse a config that asks for other scores, or for another way to choose by them."""
    asked_scoring = config.get("scoring_func", str, scoring)
    asked_method = config.get("topk_method", str, methods[0])
    if asked_scoring != scoring or asked_method not in methods:
        raise config.unsupported(f"{asked_method} routing on {asked_scoring} scores in this family")


def _read_activation(config: Config) -> Activation:
    name = config.get("hidden_act", str, "silu")
    if name not in _ACTIVATIONS:
        raise config.unsupported(f"the activation {name}")
    return _ACTIVATIONS[name]
