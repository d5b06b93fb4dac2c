"""The files of DeepSeek-V4, GLM-5.3-Flash and Qwen3.8-Flash-Next have tables and keys that no others have."""

import numpy as np
import pytest

from snugllm import LLM, BadInputError
from snugllm.checkpoint.shards import list_tensors
from snugllm.checkpoint.source import find_model
from snugllm.engine.transfer.identity import hash_weights
from snugllm.spec.placement import Offload
from tests.checkpoint.gguf.test_architectures import IN_BLOCKS, OPTIONS, assert_file_matches, save
from tests.checkpoint.gguf.test_latent_families import lacking, review, with_copy, without
from tests.support.gguf_streams import add_key
from tests.support.offload import planning_with
from tests.support.parity import assert_matches, exercise


def with_key(key, value):
    return lambda writer, _: add_key(writer, key, value)


def test_deepseek_v4_may_have_mxfp4_experts_in_ram_and_reads_its_longest_groups(tmp_path):
    def type_of(name):
        return "MXFP4" if "_exps" in name else "Q8_0"

    for_images = with_copy("blk.1.exp_probs_b_vl.bias", "blk.2.exp_probs_b.bias")
    folder, file = save(tmp_path, "deepseek_v4", IN_BLOCKS["deepseek_v4"], type_of=type_of, edit=for_images)
    with planning_with(Offload(2, 20, 30_000)), LLM(file, **OPTIONS) as llm:
        assert_matches(folder, "float32", *exercise(llm, [270], new_tokens=1))
    assert any("MXFP4" in name for name in llm.plan.weight_formats)
    assert llm.plan.device.items["experts"] > 0


def test_a_table_of_integers_does_not_make_a_file_less_than_float32(tmp_path):
    _, file = save(tmp_path, "deepseek_v4")
    assert find_model(str(file)).config(None).get("dtype", str) == "float32"


def test_glm_may_lack_a_bound_on_its_decay_and_have_an_idle_indexer(tmp_path):
    def add_indexer(_, tensors):
        own = {name: tensor for name, tensor in tensors.items() if name.startswith("blk.1.indexer")}
        tensors |= {name.replace("blk.1.", "blk.2."): tensor for name, tensor in own.items()}

    folder, file = save(tmp_path, "glm5_next", {"linear_lower_bound": None}, edit=add_indexer)
    assert_file_matches(file, folder)


def test_the_table_of_ngrams_stays_in_its_blocks(tmp_path):
    def type_of(name):
        return "Q5_0" if name == "per_layer_token_embd.weight" else "F32"

    folder, file = save(tmp_path, "qwen4_exp", {"ple_embed_dim": 6 * 160}, type_of=type_of)
    assert any("Q5_0" in name for name in assert_file_matches(file, folder).weight_formats)


@pytest.mark.parametrize(("ratio", "stated"), [(2, [0, 0, 0, 2]), (4, [0, 0, 0])], ids=["with-mtp", "without"])
def test_qwen_uses_its_indexers_even_if_the_converter_gave_them_no_ratio(tmp_path, ratio, stated):
    edit = with_key("attention.compress_ratios", stated)
    folder, file = save(tmp_path, "qwen4_exp", {"indexer_compress_ratio": ratio}, edit=edit)
    assert_file_matches(file, folder)


def test_qwen_may_have_no_ngrams(tmp_path):
    folder, file = save(tmp_path, "qwen4_exp", {"ple_layer_ids": []})
    assert_file_matches(file, folder)


@pytest.mark.parametrize(("keys_type", "joined_type"), [("Q8_0", "Q8_0"), ("Q4_0", "F32")])
def test_any_rows_of_an_indexers_joined_projection_are_those_of_the_whole(tmp_path, keys_type, joined_type):
    def type_of(name):
        return keys_type if "indexer.k_proj" in name else "Q8_0"

    _, file = save(tmp_path, "qwen4_exp", IN_BLOCKS["qwen4_exp"], type_of=type_of)
    tensor = list_tensors(find_model(str(file)))["model.layers.2.self_attn.indexer.index_qk_proj.weight"]
    assert tensor.dtype == joined_type
    whole = tensor.read().reshape(620, -1)
    for rows in (range(3, 60), range(590, 600), range(590, 610), range(600, 620), range(605, 610)):
        assert (tensor.rows(rows).read() == whole[rows].ravel()).all()


def test_nodes_tell_models_apart_by_either_half_of_that_projection(tmp_path):
    edits = [None, *(with_tensor(f"blk.2.indexer.{side}_proj.weight", np.negative) for side in "qk")]
    files = [save(tmp_path / str(index), "qwen4_exp", edit=edit)[1] for index, edit in enumerate(edits)]
    assert len({hash_weights(list_tensors(find_model(str(file)))) for file in files}) == 3


def with_tensor(name, change):
    return lambda _, tensors: tensors.update({name: change(tensors[name])})


TABLE = "per_layer_token_embd.weight"
HASHES = "blk.0.ffn_gate_tid2eid.weight"


@pytest.mark.parametrize(
    ("family", "edit", "cause"),
    [
        ("deepseek_v4", with_key("expert_gating_func", 2), "deepseek4.expert_gating_func"),
        ("deepseek_v4", with_key("expert_group_count", 7), "deepseek4.expert_group_count"),
        ("deepseek_v4", with_key("expert_weights_norm", False), "norm_topk_prob false"),
        ("deepseek_v4", with_key("attention.compress_ratios", [0, 4, 32]), "with the ratio 32"),
        ("deepseek_v4", with_key("attention.compress_ratios", [0, 4]), "2 values for 3 layers"),
        ("deepseek_v4", with_key("attention.compress_ratios", 4.5), "must have whole numbers"),
        ("deepseek_v4", with_key("attention.indexer.source_layers", [1]), "indexer.source_layers"),
        ("deepseek_v4", with_key("hyper_connection.single_pass", True), "hyper_connection.single_pass"),
        ("deepseek_v4", with_key("swiglu_clamp_exp", [0.9, 0.9, 7.0]), "deepseek4.swiglu_clamp_exp"),
        ("deepseek_v4", with_key("swiglu_clamp_shexp", 7.0), "deepseek4.swiglu_clamp_shexp"),
        ("deepseek_v4", lacking(HASHES), "tid2eid, and the checkpoint lacks it"),
        ("deepseek_v4", with_tensor(HASHES, np.float32), "tid2eid in .* is F32"),
        ("deepseek_v4", with_tensor("blk.0.attn_kv.weight", np.int32), "attn_kv.weight in .* is of type I32"),
        ("deepseek_v4", with_copy("blk.1.ffn_gate_tid2eid.weight", HASHES), "tid2eid, for which Snug has no place"),
        ("glm5_next", without("glm5-next.swiglu_clamp_exp"), "SwiGLU without a limit"),
        ("glm5_next", with_key("swiglu_clamp_exp", 0.0), "glm5-next.swiglu_clamp_exp"),
        ("glm5_next", with_key("attention.indexer.kpool_select_tail", False), "kpool_select_tail"),
        ("glm5_next", with_key("attention.indexer.kpool", 5), "groups of 5 tokens"),
        ("glm5_next", with_key("attention.layer_norm_epsilon", 1e-3), "glm5-next.attention.layer_norm_epsilon"),
        ("glm5_next", with_key("rope.dimension_count", 2), "rotary positions"),
        ("qwen4_exp", with_key("attention.compress_ratios", [0, 0, 4, 8]), "qwen4exp.attention.compress_ratios"),
        ("qwen4_exp", with_key("hyper_connection.magnitude", 2.0), "hyper_connection.magnitude"),
        ("qwen4_exp", with_key("ple.layers", [0, 1]), "qwen4exp.ple.layers"),
        ("qwen4_exp", with_key("ple.seed", 1), "qwen4exp.ple.seed"),
        ("qwen4_exp", with_key("ple.head_offsets", [0, 101, 204, 311, 420, 534]), "qwen4exp.ple.head_offsets"),
        ("qwen4_exp", with_key("ple.head_vocab_sizes", [101, 103, 107, 109, 113, 126]), "not 6 primes in a row"),
        ("qwen4_exp", with_key("ple.layer_multipliers", [3, 5]), "ple_layer_multipliers must be 3"),
        ("qwen4_exp", with_tensor(TABLE, lambda table: table[:600]), r"has the shape \[600, 7\]"),
        ("qwen4_exp", with_copy("per_layer_token_embd.scale", "blk.0.ssm_a"), "per_layer_token_embd.scale, for which"),
        ("qwen4_exp", without("qwen4exp.ple.layers"), f"{TABLE}, for which"),
        ("qwen4_exp", lacking("indexer.k_proj.weight"), "indexer.q_proj.weight, for which"),
    ],
)
def test_what_a_file_lacks_or_misstates_is_refused_by_name(tmp_path, family, edit, cause):
    _, file = save(tmp_path, family, edit=edit)
    with pytest.raises(BadInputError, match=cause):
        review(file)
