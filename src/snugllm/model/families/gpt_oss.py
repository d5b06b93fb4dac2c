"""gpt-oss has a window in every other layer, sinks, biases throughout, and experts with a clamped SwiGLU."""

from dataclasses import replace

from snugllm.checkpoint.config import FULL, SLIDING, Config
from snugllm.model.blocks.moe import MoeNames, MoeSpec
from snugllm.model.readers.attention import read_attention, read_layer_windows, read_window
from snugllm.model.readers.mlp import read_moe, require_routing
from snugllm.model.readers.model import layer_indices, read_decoder, read_eps, usual_layer
from snugllm.model.spec import ModelSpec
from snugllm.model.streams.pre_norm import PreNormSpec
from snugllm.spec.activation import SILU, Activation

_NAMES = MoeNames(router=("mlp.router.weight",), router_bias=("mlp.router.bias",), interleaved=True)
_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def read(config: Config) -> ModelSpec:
    config = _with_defaults(config)
    attention = read_attention(config, "self_attn", head_dim=64, theta=150000.0, reads_windows=True)
    attention = replace(attention, sinks=True)
    windows = read_layer_windows(config, read_window(config, default=128))
    moe = _read_experts(config)
    layers = [usual_layer(index, replace(attention, window=window), moe) for index, window in enumerate(windows)]
    return read_decoder(config, layers, PreNormSpec(read_eps(config, 1e-5)), attention.rope)


def _with_defaults(config: Config) -> Config:
    """Fill in the fields whose defaults differ from those of other families."""
    kinds = [FULL if index % 2 else SLIDING for index in layer_indices(config)]
    return config.with_defaults({"attention_bias": True, "layer_types": kinds, "rope_parameters": _YARN})


def _read_experts(config: Config) -> MoeSpec:
    """A softmax over the chosen experts' logits is the softmax over all of them, renormalised."""
    require_routing(config, "softmax", ("greedy",))
    moe = read_moe(config, _NAMES, width_field="intermediate_size", renormalise=True)
    if moe.activation != SILU:
        raise config.unsupported(f"the activation {config.get('hidden_act', str)} in this family")
    activation = Activation(
        "clamped_swiglu", slope=config.positive("swiglu_alpha", 1.702), limit=config.positive("swiglu_limit", 7.0)
    )
    return replace(moe, activation=activation, bias=True)


READERS = {"gpt_oss": read}
