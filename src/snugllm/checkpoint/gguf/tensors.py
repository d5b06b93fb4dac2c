"""This gives GGUF's tensors the names, the shapes and the order of rows that they have in a Hugging Face checkpoint."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from snugllm.checkpoint.config import Config
from snugllm.checkpoint.gguf.rearranged import JoinedExpansion, UnpairedRows
from snugllm.checkpoint.stored import StoredTensor
from snugllm.spec.errors import BadInputError
from snugllm.spec.formats import FLOATS

EMBEDDING = "token_embd.weight"

_IN_LAYER = re.compile(r"blk\.(?P<layer>0|[1-9][0-9]{0,5})\.(?P<name>.+)")
_PARTS = ("weight", "bias", "k_scale", "v_scale")
_MOST_EXPERTS = 4096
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


@dataclass(frozen=True)
class Conversion:
    """This is what llama.cpp's converter does to one architecture's tensors, beyond the usual."""

    # The checkpoint's names for a layer's modules, or for single tensors. A stack has {} for each expert's number.
    names: Mapping[str, str] = field(default_factory=dict)
    pairs_rows: bool = False  # whether it moves each head's queries and keys from halves into pairs


def restore(
    stored: Mapping[str, StoredTensor], config: Config, conversion: Conversion, *, blocks: int
) -> dict[str, StoredTensor]:
    """Return the checkpoint's tensors, and refuse any that is unknown.

    Of the file's `blocks`, those beyond the config's layers are for multi-token prediction, and are left out.
    """
    restored = {}
    layers = [_LayerTensors(index, config) for index in range(config.count("num_hidden_layers"))]
    for name, tensor in stored.items():
        found = _IN_LAYER.fullmatch(name)
        if name in _OUTER_NAMES:
            restored[_OUTER_NAMES[name]] = tensor
        elif found is None or int(found["layer"]) >= blocks:
            raise unexplained(name, config.origin)
        elif int(found["layer"]) < len(layers):
            layers[int(found["layer"])].tensors[found["name"]] = tensor
    for layer in layers:
        layer.part_attention()
        layer.part_experts()
        layer.join_expansion()
        if conversion.pairs_rows:
            layer.unpair_rows()
        restored.update(layer.named({**_USUAL_NAMES, **conversion.names}))
        if len(restored) > _MOST_TENSORS:
            raise BadInputError(f"{config.origin} has over {_MOST_TENSORS:,} matrices, which no model has.")
    return restored


def unexplained(name: str, origin: str) -> BadInputError:
    return BadInputError(
        f"{origin} has the tensor {name:.80}, for which Snug has no place in this architecture, and the results could "
        "be wrong without it. Use another file, or the model in safetensors."
    )


class _LayerTensors:
    """These are one layer's tensors, under GGUF's names less their `blk.N.`, while the converter's steps are undone."""

    def __init__(self, index: int, config: Config) -> None:
        self.tensors: dict[str, StoredTensor] = {}
        self._stacks: dict[str, list[StoredTensor]] = {}  # with a tensor for each expert
        self._index = index
        self._config = config

    def part_attention(self) -> None:
        """Cut fused queries, keys and values apart."""
        for part in ("weight", "bias"):
            if f"attn_qkv.{part}" in self.tensors:
                queries = self._head_rows("num_attention_heads")
                keys = self._head_rows("num_key_value_heads")
                fused = self._take(f"attn_qkv.{part}", queries + 2 * keys)
                self._put(f"attn_q.{part}", fused.rows(range(queries)))
                self._put(f"attn_k.{part}", fused.rows(range(queries, queries + keys)))
                self._put(f"attn_v.{part}", fused.rows(range(queries + keys, queries + 2 * keys)))

    def part_experts(self) -> None:
        """Cut stacks into their experts, and an expert's fused gate and up apart."""
        for name in [name for name in self.tensors if name.endswith("_exps.weight")]:
            experts = self._config.get("num_experts", int, 0)
            if not 1 <= experts <= _MOST_EXPERTS or len(self.tensors[name].shape) != 3:
                raise self._unexplained(name)
            stack = self._take(name, experts)
            self._stacks[name] = [stack.entry(index) for index in range(experts)]
        fused = self._stacks.pop("ffn_gate_up_exps.weight", None)
        if fused:
            height = fused[0].shape[0]
            halves = {"ffn_gate_exps.weight": range(height // 2), "ffn_up_exps.weight": range(height // 2, height)}
            for name, rows in halves.items():
                if name in self._stacks:
                    raise self._unexplained(name)
                self._stacks[name] = [expert.rows(rows) for expert in fused]

    def join_expansion(self) -> None:
        """Join the two halves of latent attention's `kv_b_proj`. A file that has it whole as well keeps that."""
        if not {"attn_k_b.weight", "attn_v_b.weight"} <= self.tensors.keys():
            return
        heads = self._config.count("num_attention_heads")
        rank = self._config.count("kv_lora_rank")
        keys = self._take("attn_k_b.weight", heads, rank, self._config.count("qk_nope_head_dim"))
        values = self._take("attn_v_b.weight", heads, self._config.count("v_head_dim"), rank)
        self.tensors.setdefault("attn_kv_b.weight", JoinedExpansion.of(keys, values))

    def unpair_rows(self) -> None:
        """Put each head's queries and keys back into halves, as rotary embeddings take them."""
        head_dim = self._config.count("head_dim")
        if head_dim % 2 or self._config.get("partial_rotary_factor", float) != 1:
            raise self._config.unsupported("partial rotary embeddings in this architecture")
        for module, heads in (("attn_q", "num_attention_heads"), ("attn_k", "num_key_value_heads")):
            for name in self.tensors.keys() & {f"{module}.weight", f"{module}.bias"}:
                self.tensors[name] = UnpairedRows.of(self._take(name, self._head_rows(heads)), head_dim)

    def named(self, names: Mapping[str, str]) -> Iterator[tuple[str, StoredTensor]]:
        """Yield the tensors under the checkpoint's names."""
        for name, tensor in self.tensors.items():
            yield self._own_name(name, names), tensor
        for name, experts in self._stacks.items():
            own_name = self._own_name(name, names)
            for index, expert in enumerate(experts):
                yield own_name.format(index), expert

    def _own_name(self, name: str, names: Mapping[str, str]) -> str:
        module, _, part = name.partition(".")
        if name in names:
            return f"model.layers.{self._index}.{names[name]}"
        if module in names and part in _PARTS:
            return f"model.layers.{self._index}.{names[module]}.{part}"
        raise self._unexplained(name)

    def _head_rows(self, heads: str) -> int:
        return self._config.count(heads) * self._config.count("head_dim")

    def _take(self, name: str, *sizes: int) -> StoredTensor:
        """Remove a tensor, whose shape must begin with these sizes and have at most three."""
        tensor = self.tensors.pop(name)
        is_cut_across_blocks = len(tensor.shape) == 1 and tensor.dtype not in FLOATS
        if tensor.shape[: len(sizes)] != sizes or len(tensor.shape) > 3 or is_cut_across_blocks:
            raise BadInputError(
                f"The tensor blk.{self._index}.{name} in {self._config.origin} is {tensor.dtype} of the shape "
                f"{list(tensor.shape)}, and its metadata calls for {list(sizes)} first. Download or convert it again."
            )
        return tensor

    def _put(self, name: str, tensor: StoredTensor) -> None:
        if name in self.tensors:
            raise self._unexplained(name)
        self.tensors[name] = tensor

    def _unexplained(self, name: str) -> BadInputError:
        return unexplained(f"blk.{self._index}.{name}", self._config.origin)
