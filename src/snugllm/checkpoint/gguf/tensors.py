"""This gives GGUF's tensors the names, the shapes and the order of rows that they have in a Hugging Face checkpoint."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from snugllm.checkpoint.config import Config
from snugllm.checkpoint.gguf.layer import LayerTensors, unexplained
from snugllm.checkpoint.gguf.rearranged import Recomputed
from snugllm.checkpoint.stored import StoredTensor
from snugllm.spec.errors import BadInputError

EMBEDDING = "token_embd.weight"

_IN_LAYER = re.compile(r"blk\.(?P<layer>0|[1-9][0-9]{0,5})\.(?P<name>.+)")
_MOST_TENSORS = 2**20  # with each expert's counted apart

_OUTER_NAMES = {
    EMBEDDING: "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
}
_USUAL_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "ffn_gate_exps": "mlp.experts.{}.gate_proj",
    "ffn_up_exps": "mlp.experts.{}.up_proj",
    "ffn_down_exps": "mlp.experts.{}.down_proj",
    "ffn_gate_shexp": "mlp.shared_experts.gate_proj",
    "ffn_up_shexp": "mlp.shared_experts.up_proj",
    "ffn_down_shexp": "mlp.shared_experts.down_proj",
}
_MTP_NAMES = {
    "nextn.eh_proj": "eh_proj",
    "nextn.e_proj": "e_proj",
    "nextn.h_proj": "h_proj",
    "nextn.enorm": "enorm",
    "nextn.hnorm": "hnorm",
    "nextn.shared_head_norm": "shared_head.norm",
    "nextn.shared_head_head": "shared_head.head",
    "nextn.embed_tokens": "embed_tokens",
}


@dataclass(frozen=True)
class Conversion:
    """This is what llama.cpp's converter does to one architecture's tensors, beyond the usual."""

    # The checkpoint's names for a layer's modules, or for single tensors. A stack has {} for each expert's number.
    names: Mapping[str, str] = field(default_factory=dict)
    outer_names: Mapping[str, str] = field(default_factory=dict)  # the same for the tensors outside the layers
    layers: str = "model.layers"  # what comes before a layer's number in the checkpoint
    pairs_rows: bool = False  # whether it moves each head's queries and keys from halves into pairs
    raised_norms: tuple[str, ...] = ()  # It adds 1 to the weights whose names in the checkpoint end like these.
    undo: Callable[[LayerTensors], None] = lambda _: None  # what else it does to a layer
    finish: Callable[[dict[str, StoredTensor]], None] = lambda _: None  # what is left to undo once all are renamed
    # For the layer of multi-token prediction: how DeepSeek-V3's names within it start, and how the checkpoint's do.
    # The first that fits a name applies, and the last is empty.
    mtp_names: Mapping[str, str] = field(default_factory=dict)
    mtp_outer_names: Mapping[str, str] = field(default_factory=dict)  # its tensors that the file has outside its block


def restore(
    stored: Mapping[str, StoredTensor], config: Config, conversion: Conversion, *, blocks: int
) -> dict[str, StoredTensor]:
    """Return the checkpoint's tensors, and refuse any that is unknown.

    Of the file's `blocks`, those beyond the config's layers are for multi-token prediction, and are left out.
    """
    restored = {}
    outer_names = {**_OUTER_NAMES, **conversion.outer_names}
    layers = [LayerTensors(index, config) for index in range(config.count("num_hidden_layers"))]
    for name, tensor in stored.items():
        found = _IN_LAYER.fullmatch(name)
        if name in outer_names:
            restored[outer_names[name]] = tensor
        elif found is None or int(found["layer"]) >= blocks:
            raise unexplained(name, config.origin)
        elif int(found["layer"]) < len(layers):
            layers[int(found["layer"])].tensors[found["name"]] = tensor
    for layer in layers:
        for within, tensor in _restore_layer(layer, conversion, _USUAL_NAMES):
            restored[f"{conversion.layers}.{layer.index}.{within}"] = tensor
        if len(restored) > _MOST_TENSORS:
            raise BadInputError(f"{config.origin} has over {_MOST_TENSORS:,} matrices, which no model has.")
    _lower_norms(restored, conversion)
    conversion.finish(restored)
    return restored


def restore_mtp(stored: Mapping[str, StoredTensor], config: Config, conversion: Conversion) -> dict[str, StoredTensor]:
    """Return the checkpoint's tensors of the first layer for multi-token prediction, which follows the model's own."""
    layer = LayerTensors(config.count("num_hidden_layers"), config)
    block = f"blk.{layer.index}."
    layer.tensors = {name.removeprefix(block): tensor for name, tensor in stored.items() if name.startswith(block)}
    if not layer.tensors:
        return {}
    restored = {own: stored[name] for name, own in conversion.mtp_outer_names.items() if name in stored}
    starts = conversion.mtp_names or {"": f"{conversion.layers}.{layer.index}."}
    for within, tensor in _restore_layer(layer, conversion, {**_USUAL_NAMES, **_MTP_NAMES}):
        start = next(start for start in starts if within.startswith(start))
        restored[starts[start] + within.removeprefix(start)] = tensor
    _lower_norms(restored, conversion)
    return restored


def _restore_layer(
    layer: LayerTensors, conversion: Conversion, names: Mapping[str, str]
) -> Iterator[tuple[str, StoredTensor]]:
    conversion.undo(layer)
    layer.part_attention()
    layer.part_experts()
    layer.join_expansion()
    if conversion.pairs_rows:
        layer.unpair_rows()
    return layer.named({**names, **conversion.names})


def _lower_norms(tensors: dict[str, StoredTensor], conversion: Conversion) -> None:
    for name, tensor in tensors.items():
        if name.endswith(conversion.raised_norms):
            tensors[name] = Recomputed.of(tensor, lambda weights: weights - 1)
