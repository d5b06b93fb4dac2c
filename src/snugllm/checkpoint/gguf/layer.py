"""The converter's steps are undone here, one layer at a time."""

from collections.abc import Iterator, Mapping

from snugllm.checkpoint.config import Config
from snugllm.checkpoint.gguf.rearranged import JoinedExpansion, UnpairedRows, column_halves
from snugllm.checkpoint.stored import StoredTensor
from snugllm.spec.errors import BadInputError
from snugllm.spec.formats import FLOATS

_PARTS = ("weight", "bias", "k_scale", "v_scale")
_MOST_EXPERTS = 4096


def unexplained(name: str, origin: str) -> BadInputError:
    return BadInputError(
        f"{origin} has the tensor {name:.80}, for which Snug has no place in this architecture, and the results could "
        "be wrong without it. Use another file, or the model in safetensors."
    )


class LayerTensors:
    """These are one layer's tensors, under GGUF's names less their `blk.N.`, while the converter's steps are undone."""

    def __init__(self, index: int, config: Config) -> None:
        self.tensors: dict[str, StoredTensor] = {}
        self._stacks: dict[str, list[StoredTensor]] = {}  # with a tensor for each expert
        self.index = index
        self.config = config

    def part(self, fused: str, **heights: int) -> None:
        """If the layer has this module, cut it into those whose rows it joins."""
        for suffix in ("weight", "bias"):
            if f"{fused}.{suffix}" not in self.tensors:
                continue
            whole = self.take(f"{fused}.{suffix}", sum(heights.values()))
            first = 0
            for module, height in heights.items():
                self.put(f"{module}.{suffix}", whole.rows(range(first, first + height)))
                first += height

    def part_qkv(self, *, queries: int, keys: int) -> None:
        """Cut fused queries, keys and values apart, given their rows. Values have as many as keys."""
        self.part("attn_qkv", attn_q=queries, attn_k=keys, attn_v=keys)

    def part_attention(self) -> None:
        """Do that by the config's heads, if the layer has them fused."""
        if self.tensors.keys() & {"attn_qkv.weight", "attn_qkv.bias"}:
            self.part_qkv(queries=self.head_rows("num_attention_heads"), keys=self.head_rows("num_key_value_heads"))

    def part_experts(self) -> None:
        """Cut stacks into their experts, and an expert's fused gate and up apart."""
        for name in [name for name in self.tensors if name.endswith(("_exps.weight", "_exps.bias"))]:
            experts = self.config.get("num_experts", int, 0)
            dimensions = 3 if name.endswith("weight") else 2
            if not 1 <= experts <= _MOST_EXPERTS or len(self.tensors[name].shape) != dimensions:
                raise self._unexplained(name)
            stack = self.take(name, experts)
            self._stacks[name] = [stack.entry(index) for index in range(experts)]
        fused = self._stacks.pop("ffn_gate_up_exps.weight", None)
        if fused:
            height = fused[0].shape[0]
            halves = {"ffn_gate_exps.weight": range(height // 2), "ffn_up_exps.weight": range(height // 2, height)}
            for name, rows in halves.items():
                if name in self._stacks:
                    raise self._unexplained(name)
                self._stacks[name] = [expert.rows(rows) for expert in fused]

    def part_mtp_projection(self) -> None:
        """Cut the projection of multi-token prediction into that of the embedding and that of the hidden state."""
        if "nextn.eh_proj.weight" in self.tensors:
            hidden = self.config.count("hidden_size")
            embedding, state = column_halves(self.take("nextn.eh_proj.weight", hidden, 2 * hidden))
            self.put("nextn.e_proj.weight", embedding)
            self.put("nextn.h_proj.weight", state)

    def join_expansion(self) -> None:
        """Join the two halves of latent attention's `kv_b_proj`. A file that has it whole as well keeps that."""
        if not {"attn_k_b.weight", "attn_v_b.weight"} <= self.tensors.keys():
            return
        heads = self.config.count("num_attention_heads")
        rank = self.config.count("kv_lora_rank")
        keys = self.take("attn_k_b.weight", heads, rank, self.config.count("qk_nope_head_dim"))
        values = self.take("attn_v_b.weight", heads, self.config.count("v_head_dim"), rank)
        self.tensors.setdefault("attn_kv_b.weight", JoinedExpansion.of(keys, values))

    def unpair_rows(self) -> None:
        """Put each head's queries and keys back into halves, as rotary embeddings take them."""
        head_dim = self.config.count("head_dim")
        if head_dim % 2 or self.config.get("partial_rotary_factor", float) != 1:
            raise self.config.unsupported("partial rotary embeddings in this architecture")
        for module, heads in (("attn_q", "num_attention_heads"), ("attn_k", "num_key_value_heads")):
            for name in self.tensors.keys() & {f"{module}.weight", f"{module}.bias"}:
                self.tensors[name] = UnpairedRows.of(self.take(name, self.head_rows(heads)), head_dim)

    def named(self, names: Mapping[str, str]) -> Iterator[tuple[str, StoredTensor]]:
        """Yield the tensors under the checkpoint's names within a layer."""
        for name, tensor in self.tensors.items():
            yield self._own_name(name, names), tensor
        for name, experts in self._stacks.items():
            own_name = self._own_name(name, names)
            for index, expert in enumerate(experts):
                yield own_name.format(index), expert

    def _own_name(self, name: str, names: Mapping[str, str]) -> str:
        module, _, part = name.rpartition(".")
        if name in names:
            return names[name]
        if module in names and part in _PARTS:
            return f"{names[module]}.{part}"
        raise self._unexplained(name)

    def head_rows(self, heads: str) -> int:
        return self.config.count(heads) * self.config.count("head_dim")

    def take(self, name: str, *sizes: int) -> StoredTensor:
        """Remove a tensor, whose shape must begin with these sizes and have at most three."""
        tensor = self.tensors.pop(name)
        is_cut_across_blocks = len(tensor.shape) == 1 and tensor.dtype not in FLOATS
        if tensor.shape[: len(sizes)] != sizes or len(tensor.shape) > 3 or is_cut_across_blocks:
            raise BadInputError(
                f"The tensor blk.{self.index}.{name} in {self.config.origin} is {tensor.dtype} of the shape "
                f"{list(tensor.shape)}, and its metadata calls for {list(sizes)} first. Download or convert it again."
            )
        return tensor

    def put(self, name: str, tensor: StoredTensor) -> None:
        if name in self.tensors:
            raise self._unexplained(name)
        self.tensors[name] = tensor

    def _unexplained(self, name: str) -> BadInputError:
        return unexplained(f"blk.{self.index}.{name}", self.config.origin)
