"""Qwen3-Next and Qwen3.5 to 3.8 have layers of the delta rule, of which the converter changes almost every tensor.

In a checkpoint, each key head's value heads follow each other. Qwen3.5's files have them *tiled*: the first value head
of every key head, then every second one, and so on.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, Keys

from snugllm.checkpoint.config import FULL, LINEAR
from snugllm.checkpoint.gguf import fields
from snugllm.checkpoint.gguf.fields import Fields
from snugllm.checkpoint.gguf.layer import LayerTensors
from snugllm.checkpoint.gguf.metadata import Metadata
from snugllm.checkpoint.gguf.rearranged import ChosenColumns, ChosenHeads, Recomputed
from snugllm.checkpoint.gguf.tensors import Conversion
from snugllm.spec.sizes import fewest_filling

_RECURRENT_LAYERS = "{arch}.attention.recurrent_layers"
_MOST_HEADS = 1024
_WIDEST_HEAD = 1024

_NAMES = {
    "post_attention_norm": "post_attention_layernorm",
    "ssm_in": "linear_attn.in_proj_qkvz",
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_a": "linear_attn.A_log",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
}
_MTP_NORMS = {"enorm": "mtp.pre_fc_norm_embedding", "hnorm": "mtp.pre_fc_norm_hidden", "shared_head.norm": "mtp.norm"}
_MTP_NAMES = {**_MTP_NORMS, "eh_proj": "mtp.fc", "": "mtp.layers.0."}
_RAISED_NORMS = tuple(
    f"{name}.weight" for name in ("layernorm", "q_norm", "k_norm", "model.norm", *_MTP_NORMS.values())
)


def qwen3_next(metadata: Metadata) -> tuple[Fields, Conversion]:
    config = {
        "model_type": "qwen3_next",
        **_mixers(metadata),
        **_experts(metadata),
        "parted_projections": not metadata.has_tensor("ssm_in.weight"),  # Older files have it as the checkpoint has.
    }
    return config, _conversion(is_tiled=False)


def qwen3_5(metadata: Metadata) -> tuple[Fields, Conversion]:
    config = {"model_type": "qwen3_5_text", **_mixers(metadata)}
    config["interleaved_key_heads"] = _heads_in_whole_blocks(metadata, config["linear_value_head_dim"])
    if config["linear_num_value_heads"] == config["linear_num_key_heads"]:  # Tiling changes nothing.
        config["interleaved_key_heads"] = 1
    return config, _conversion(is_tiled=True)


def qwen3_5_moe(metadata: Metadata) -> tuple[Fields, Conversion]:
    config, conversion = qwen3_5(metadata)
    return {**config, "model_type": "qwen3_5_moe_text", **_experts(metadata)}, conversion


def _conversion(*, is_tiled: bool) -> Conversion:
    return Conversion(_NAMES, raised_norms=_RAISED_NORMS, undo=partial(_undo, is_tiled=is_tiled), mtp_names=_MTP_NAMES)


def _mixers(metadata: Metadata) -> Fields:
    """Return the fields of both kinds of attention."""
    value_heads = metadata.get(Keys.SSM.TIME_STEP_RANK, int)
    value_width = metadata.get(Keys.SSM.INNER_SIZE, int)
    if not 1 <= value_heads <= value_width or value_width % value_heads:
        raise metadata.error(f"{value_heads} value heads cannot be {value_width} wide together")
    config = {
        **fields.attention(metadata),
        "linear_num_key_heads": metadata.get(Keys.SSM.GROUP_COUNT, int),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": metadata.get(Keys.SSM.STATE_SIZE, int),
        "linear_value_head_dim": value_width // value_heads,
        "linear_conv_kernel_dim": metadata.get(Keys.SSM.CONV_KERNEL, int),
        **metadata.fields(full_attention_interval=Keys.LLM.FULL_ATTENTION_INTERVAL),
    }
    if _RECURRENT_LAYERS in metadata:
        marks = fields.layer_marks(metadata, _RECURRENT_LAYERS)
        config["layer_types"] = [LINEAR if is_recurrent else FULL for is_recurrent in marks]
    return config


def _experts(metadata: Metadata) -> Fields:
    return {
        **fields.experts(metadata),
        "shared_expert_intermediate_size": metadata.get(Keys.LLM.EXPERT_SHARED_FEED_FORWARD_LENGTH, int),
        "norm_topk_prob": True,  # The file does not say, and every published model has it.
    }


def _heads_in_whole_blocks(metadata: Metadata, value_dim: int) -> int:
    """Return the fewest heads whose columns are whole blocks in every output projection.

    Such a run of tiled heads cannot be parted while it is packed, so the model writes its heads in that order.
    """
    types = {tensor.dtype for name, tensor in metadata.tensors.items() if name.endswith(".ssm_out.weight")}
    block = math.lcm(*(GGML_QUANT_SIZES[GGMLQuantizationType[name]][0] for name in types))
    return fewest_filling(value_dim, block)


def _undo(layer: LayerTensors, *, is_tiled: bool) -> None:
    tensors = layer.tensors
    gate = tensors.get("ffn_gate_inp_shexp.weight")
    if gate and len(gate.shape) == 1:
        tensors["ffn_gate_inp_shexp.weight"] = replace(gate, shape=(1, *gate.shape))
    if "ssm_out.weight" not in tensors:
        layer.part_qkv(queries=2 * layer.head_rows("num_attention_heads"), keys=layer.head_rows("num_key_value_heads"))
        return
    delta_net = _DeltaNetTensors(layer)
    delta_net.part_projections()
    if is_tiled:
        delta_net.untile()
    delta_net.restore_small_tensors()


class _DeltaNetTensors:
    """A tensor that is missing is passed over here, so that the loader names it."""

    def __init__(self, layer: LayerTensors) -> None:
        config = layer.config
        self._layer = layer
        self._key_heads = config.count("linear_num_key_heads", most=_MOST_HEADS)
        self._value_heads = config.count("linear_num_value_heads", most=_MOST_HEADS)
        self._members = self._value_heads // self._key_heads
        self._value_dim = config.count("linear_value_head_dim", most=_WIDEST_HEAD)
        self._key_rows = 2 * self._key_heads * config.count("linear_key_head_dim", most=_WIDEST_HEAD)  # with queries
        self._value_rows = self._value_heads * self._value_dim

    def part_projections(self) -> None:
        """Give the input projections the four modules of Qwen3.5, in whichever way the file joins them."""
        layer = self._layer
        layer.part("attn_qkv_gate", attn_qkv=self._key_rows + self._value_rows, attn_gate=self._value_rows)
        layer.part("ssm_beta_alpha", ssm_beta=self._value_heads, ssm_alpha=self._value_heads)
        layer.part("attn_qkv", ssm_qkv=self._key_rows + self._value_rows)  # Under its old name, it is attention's.
        if "ssm_ba.weight" in layer.tensors and "ssm_in.weight" not in layer.tensors:
            both = layer.take("ssm_ba.weight", 2 * self._value_heads)
            layer.put("ssm_beta.weight", ChosenHeads.of(both, self._members, range(0, 2 * self._key_heads, 2)))
            layer.put("ssm_alpha.weight", ChosenHeads.of(both, self._members, range(1, 2 * self._key_heads, 2)))

    def untile(self) -> None:
        for name in ("ssm_qkv.weight", "ssm_conv1d.weight"):
            self._untile_rows(name, head_rows=self._value_dim, first_row=self._key_rows)
        self._untile_rows("attn_gate.weight", head_rows=self._value_dim)
        for name in ("ssm_beta.weight", "ssm_alpha.weight", "ssm_dt.bias", "ssm_a"):
            self._untile_rows(name, head_rows=1)

        config = self._layer.config
        together = config.count("interleaved_key_heads")
        if self._key_heads % together:
            raise config.unsupported(f"blocks of {together} heads in ssm_out, with {self._key_heads} key heads")
        if self._members > 1:
            out = self._layer.take("ssm_out.weight", config.count("hidden_size"), self._value_rows)
            places = self._tiled_places(self._key_heads // together)
            self._layer.put("ssm_out.weight", ChosenColumns.of(out, runs=len(places), order=places))

    def restore_small_tensors(self) -> None:
        tensors = self._layer.tensors
        if "ssm_a" in tensors:
            tensors["ssm_a"] = Recomputed.of(tensors["ssm_a"], log_rates)
        taps = tensors.get("ssm_conv1d.weight")
        if taps:
            tensors["ssm_conv1d.weight"] = replace(taps, shape=(taps.shape[0], 1, *taps.shape[1:]))

    def _untile_rows(self, name: str, head_rows: int, first_row: int = 0) -> None:
        """Put the value heads, which begin at `first_row`, into the checkpoint's order."""
        if name not in self._layer.tensors:
            return
        tiled = self._layer.take(name, first_row + self._value_heads * head_rows)
        run = math.gcd(head_rows, first_row)
        order = list(range(first_row // run))
        for place in self._tiled_places(self._key_heads):
            first = (first_row + place * head_rows) // run
            order += range(first, first + head_rows // run)
        self._layer.put(name, ChosenHeads.of(tiled, run, order))

    def _tiled_places(self, groups: int) -> list[int]:
        """Return where the file has each member of each group, given in the checkpoint's order."""
        return [member * groups + group for group in range(groups) for member in range(self._members)]


def log_rates(negated_rates: np.ndarray) -> np.ndarray:
    """Return A_log, given the file's -exp(A_log), which may have become 0."""
    with np.errstate(divide="ignore", invalid="ignore"):
        logarithms: np.ndarray = np.log(-negated_rates)
    return logarithms
