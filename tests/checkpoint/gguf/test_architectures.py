"""Each family's GGUF file gives the logits that its reference gets from the checkpoint that it was made from."""

import zlib

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM

from snugllm import LLM, BadInputError
from snugllm.checkpoint.shards import list_tensors
from snugllm.checkpoint.source import find_model
from snugllm.engine.startup.sequence import Startup
from snugllm.engine.transfer.identity import hash_weights
from snugllm.spec.options import Options
from snugllm.spec.placement import Offload
from tests.support import kimi_k3
from tests.support.checkpoints import SMALL, changed, save_random
from tests.support.gguf_files import save_gguf
from tests.support.offload import planning_with
from tests.support.parity import MANY_PROMPTS, assert_matches, exercise, relative_error
from tests.support.ranks import launcher

LIMITS = {"max_num_batched_tokens": 24, "max_num_seqs": 4, "kv_cache_tokens": 512}
OPTIONS = {"device": "cpu", "dtype": "float32", "skip_tokenizer_init": True, **LIMITS}

# These leave out what no published model has, and so GGUF cannot say.
_YARN = SMALL["deepseek_v3"].rope_parameters | {"mscale": 1.0, "mscale_all_dim": 1.0, "truncate": True}
CHANGES = {
    "qwen3_moe": {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": [], "num_hidden_layers": 2},
    "glm4_moe_lite": {"rope_interleave": True},
    "deepseek_v3": {"rope_parameters": _YARN},
    "deepseek_v32": {"rope_parameters": _YARN},
    "qwen3_next": {"mlp_only_layers": []},
    "gpt_oss": {"swiglu_limit": 7.0},
    "deepseek_v4": {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}},
}

# Every row is whole blocks of 32, also in each of two ranks.
_BLOCKS = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "v_head_dim": 16, "num_key_value_heads": 4}
_DELTA_NET = {
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 12,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}
_INDEXED = _BLOCKS | _LATENT | {"moe_intermediate_size": 64}
_THREE_LAYERS = _BLOCKS | {"num_hidden_layers": 3, "moe_intermediate_size": 64}
IN_BLOCKS = {
    "granitemoe": _BLOCKS | {"num_key_value_heads": 2},
    "deepseek_v3": _BLOCKS | _LATENT | {"moe_intermediate_size": 64},
    # A block of out_proj holds two value heads, as one of 256 does in the published models.
    "qwen3_5_moe": _BLOCKS
    | _DELTA_NET
    | {"head_dim": 16, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64},
    "glm_moe_dsa": _INDEXED | {"num_hidden_layers": 4},
    "kimi_k31": _INDEXED | kimi_k3.linear_attention(3, heads=4, head_dim=32) | {"routed_expert_hidden_size": 64},
    "deepseek_v4": _THREE_LAYERS
    | {"index_head_dim": 32, "head_dim": 32, "q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 32},
    "glm5_next": _THREE_LAYERS | _LATENT | {"index_head_dim": 32, "linear_num_heads": 4, "linear_head_dim": 32},
    "qwen4_exp": _THREE_LAYERS
    | _DELTA_NET
    | {"head_dim": 16, "shared_expert_intermediate_size": 64, "hc_lowrank": 32, "ple_embed_dim": 6 * 32},
}
TYPES = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4", "F16", "BF16"]  # all that the gguf package can write


def save(tmp_path, family, changes=None, **layout):
    config = changed(family, **CHANGES.get(family, {}) | (changes or {}))
    folder = save_random(config, tmp_path / "original")
    return folder, save_gguf(folder, tmp_path / "model.gguf", **layout)


def any_type(name):
    """Choose by the module and move on with each layer, but alike for a gate and its up, as llama.cpp does."""
    layer = int(name.split(".")[1]) if name.startswith("blk.") else 0
    module = name.split(".")[-2].replace("ffn_up", "ffn_gate")
    return TYPES[(zlib.crc32(module.encode()) + 3 * layer) % len(TYPES)]


def assert_file_matches(file, folder, **options):
    with LLM(file, **OPTIONS, **options) as llm:
        assert_matches(folder, "float32", *exercise(llm, [40], new_tokens=1))
    return llm.plan


@pytest.mark.parametrize("family", SMALL)
def test_a_family_matches_transformers(tmp_path, family):
    folder, file = save(tmp_path, family)
    model = assert_file_matches(file, folder).model
    assert (model.family, model.tied_embeddings) == (SMALL[family].model_type, SMALL[family].tie_word_embeddings)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("granitemoe", {}),
        ("granitemoe", {"fused": True}),
        ("deepseek_v3", {"part_tensors": 5}),
        ("deepseek_v3", {"fused": True, "whole_expansion": True}),
        ("qwen3_5_moe", {}),
        ("qwen3_5_moe", {"fused": True}),
        ("glm_moe_dsa", {}),
        ("kimi_k31", {}),
        ("deepseek_v4", {}),
        ("glm5_next", {}),
        ("qwen4_exp", {}),
        ("qwen4_exp", {"fused": True}),
    ],
    ids=[
        *("paired-rows", "fused", "split", "whole-expansion", "tiled-heads", "tiled-and-fused", "glm-5", "k3.1"),
        *("deepseek-v4", "glm-5.3-flash", "n-grams", "n-grams-and-fused"),
    ],
)
def test_types_may_vary_by_tensor_in_each_layout(tmp_path, family, layout):
    folder, file = save(tmp_path, family, IN_BLOCKS[family], type_of=any_type, **layout)
    assert len(assert_file_matches(file, folder).model.quantisation.formats) >= 4


def test_experts_whose_types_differ_by_layer_may_be_in_ram_and_be_streamed(tmp_path):
    folder, file = save(tmp_path, "granitemoe", IN_BLOCKS["granitemoe"] | {"num_hidden_layers": 4}, type_of=any_type)
    for module in ("gate", "down"):
        assert len({any_type(f"blk.{layer}.ffn_{module}_exps.weight") for layer in range(4)}) > 1
    with planning_with(Offload(2, 20, 30_000)):
        items = assert_file_matches(file, folder).device.items
    assert items["experts"] > 0
    assert items["streaming"] > 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "offload"),
    [("float32", {}), ("bfloat16", {}), ("float32", {"gpu_experts": 2, "stream_threshold": 20})],
    ids=["float32", "bfloat16", "experts-in-ram"],
)
@pytest.mark.parametrize("family", IN_BLOCKS)
def test_on_a_gpu_types_may_vary_by_tensor(tmp_path, family, dtype, offload):
    folder, file = save(tmp_path, family, IN_BLOCKS[family], type_of=any_type)
    with LLM(file, **OPTIONS | {"device": "cuda", "dtype": dtype, "kv_cache_tokens": 2048}, **offload) as llm:
        run = exercise(llm, MANY_PROMPTS if dtype == "bfloat16" else [1, 40], new_tokens=20)
        assert llm.engine.runner.replays > 0
    assert_matches(folder, dtype, *run)


def test_two_ranks_match_transformers(tmp_path):
    with launcher(most_ranks=2) as load:
        for family, changes in IN_BLOCKS.items():
            folder, file = save(tmp_path / family, family, changes, type_of=any_type, part_tensors=9)
            with load(file, 2, **OPTIONS) as llm:
                assert_matches(folder, "float32", *exercise(llm, [40], new_tokens=1))


def test_transformers_reads_the_same_model_from_the_file(tmp_path):
    """So the pairs of rows are not merely as these tests' writer supposes."""
    plain = {"attention_bias": False, "mlp_bias": False, "rope_parameters": SMALL["qwen3"].rope_parameters}
    _, file = save(tmp_path, "llama", plain, edit=lambda writer, _: writer.add_vocab_size(211))
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=file.name, dtype=torch.float32)
    with LLM(file, **OPTIONS) as llm:
        prompts, _, logits = exercise(llm, [40], new_tokens=1)
    with torch.no_grad():
        assert relative_error(logits[0], theirs(torch.tensor(prompts[:1])).logits[0, -1]) < 1e-4


@pytest.mark.parametrize(
    ("family", "module"),
    [
        ("granitemoe", "self_attn.q_proj"),
        ("deepseek_v3", "self_attn.kv_b_proj"),
        ("qwen3_5_moe", "linear_attn.in_proj_z"),
    ],
)
def test_any_rows_and_columns_of_a_rearranged_tensor_are_those_of_the_whole(tmp_path, family, module):
    _, file = save(tmp_path, family, IN_BLOCKS[family], type_of=lambda _: "Q8_0")
    tensor = list_tensors(find_model(str(file)))[f"model.layers.0.{module}.weight"]
    whole = tensor.read().reshape(tensor.shape[0], -1)
    piece = tensor.rows(range(3, 60)).rows(range(10, 55))
    assert (piece.read() == whole[13:58].ravel()).all()
    assert (piece.read_columns(range(32, 64)) == whole[13:58, whole.shape[1] // 2 :]).all()


def test_layers_of_multi_token_prediction_are_left_on_disk(tmp_path):
    def add_layer(writer, tensors):
        writer.add_block_count(4)
        writer.add_nextn_predict_layers(1)
        tensors["blk.3.nextn.enorm.weight"] = tensors["blk.3.attn_norm.weight"] = tensors["output_norm.weight"]

    folder, file = save(tmp_path, "glm4_moe", edit=add_layer)
    assert len(assert_file_matches(file, folder).model.layers) == 3
    assert not [name for name in list_tensors(find_model(str(file))) if "layers.3." in name]


def test_older_files_of_qwen3_next_have_the_checkpoints_projections(tmp_path):
    def join(_, tensors):
        for name, tensor in load_file(tmp_path / "original" / "model.safetensors").items():
            if "in_proj_qkvz" in name:
                layer = f"blk.{name.split('.')[2]}"
                del tensors[f"{layer}.attn_qkv.weight"], tensors[f"{layer}.attn_gate.weight"]
                tensors[f"{layer}.ssm_in.weight"] = tensor

    folder, file = save(tmp_path, "qwen3_next", edit=join)
    assert_file_matches(file, folder)


@pytest.mark.parametrize(
    ("family", "edit", "cause"),
    [
        ("gemma4", lambda writer, _: writer.add_shared_kv_layers(1), "num_kv_shared_layers"),
        ("gemma4", lambda writer, _: writer.add_embedding_length_per_layer_input(8), "hidden_size_per_layer_input"),
        ("gemma4", lambda _, tensors: tensors["rope_freqs.weight"].fill(2), "not proportional"),
        ("gemma4", lambda writer, _: writer.add_head_count_kv([3]), "has 1 values for"),
        ("gemma4", lambda writer, _: writer.add_sliding_window_pattern([False] * 2), "differ in their KV heads"),
        ("qwen3_5", lambda writer, _: writer.add_ssm_inner_size(71), "cannot be 71 wide"),
        ("qwen3_5", lambda writer, _: writer.add_ssm_group_count(3), "metadata calls for"),
        ("qwen3_5", lambda _, tensors: tensors.pop("blk.0.ssm_a"), "A_log, and the checkpoint lacks it"),
    ],
)
def test_what_a_hybrid_lacks_or_misstates_is_refused_by_name(tmp_path, family, edit, cause):
    _, file = save(tmp_path, family, edit=edit)
    with pytest.raises(BadInputError, match=cause):
        Startup(file, Options(**OPTIONS)).review()


def test_kimi_is_known_by_its_tokeniser(tmp_path):
    _, file = save(tmp_path, "deepseek_v3", edit=lambda writer, _: writer.add_tokenizer_pre("kimi-k2"))
    assert Startup(file, Options(**OPTIONS)).plan.model.family == "kimi_k2"


def test_dummy_weights_take_the_files_types(tmp_path):
    _, file = save(tmp_path, "granitemoe", IN_BLOCKS["granitemoe"], type_of=any_type)
    with LLM(file, load_format="dummy", **OPTIONS) as llm:
        assert exercise(llm, [20], new_tokens=1)[2].isfinite().all()
    assert llm.plan.device.items["weights"] == Startup(file, Options(**OPTIONS)).plan.device.items["weights"]


def test_overrides_go_by_the_configs_names(tmp_path):
    window = {"sliding_window": 21}
    folder, file = save(tmp_path, "mixtral")
    assert_file_matches(file, save_random(changed("mixtral", **window), folder), hf_overrides=window)
    shorter = Startup(file, Options(**OPTIONS, hf_overrides={"num_hidden_layers": 1})).review()
    assert "no use for" in shorter.warnings[-1]
    with pytest.raises(BadInputError, match=r"has the shape \[21, 60\]"):
        Startup(file, Options(**OPTIONS, hf_overrides={"intermediate_size": 22})).review()


def test_nodes_know_a_model_whether_or_not_it_is_split_and_tell_it_from_another(tmp_path):
    def negate(_, tensors):
        tensors["blk.0.attn_v_b.weight"] = -tensors["blk.0.attn_v_b.weight"]

    folder, file = save(tmp_path, "deepseek_v3")
    files = [file, save_gguf(folder, tmp_path / "split.gguf", part_tensors=7)]
    files.append(save_gguf(folder, tmp_path / "other.gguf", edit=negate))
    whole, split, other = (hash_weights(list_tensors(find_model(str(each)))) for each in files)
    assert whole == split != other


def test_scales_for_the_kv_cache_are_taken_only_by_an_fp8_cache(tmp_path):
    def add_scales(_, tensors):
        for layer in range(2):
            tensors[f"blk.{layer}.attn_k.k_scale"] = tensors[f"blk.{layer}.attn_v.v_scale"] = np.float32([2.0**-30])

    folder, file = save(tmp_path, "qwen3", edit=add_scales)
    assert_file_matches(file, folder)
    logits = []
    for model in (file, save_gguf(folder, tmp_path / "unscaled.gguf")):
        with LLM(model, kv_cache_dtype="fp8", **OPTIONS) as llm:
            logits.append(exercise(llm, [20], new_tokens=1)[2][0])
    assert relative_error(*logits) > 0.1  # Scales this small clip every key and value.
