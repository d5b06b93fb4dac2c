"""The files of Kimi-K3, DeepSeek-V3.2 and GLM-5 say which layers have which blocks, and each way is followed."""

import numpy as np
import pytest

from snugllm import BadInputError
from snugllm.engine.startup.sequence import Startup
from snugllm.spec.options import Options
from snugllm.spec.placement import Offload
from tests.checkpoint.gguf.test_architectures import OPTIONS, assert_file_matches, save
from tests.support.checkpoints import SMALL
from tests.support.offload import planning_with

INDEXER_TYPES = "glm-dsa.attention.indexer.types"


def without(key):
    return lambda writer, _: writer.kv_data[0].pop(key)


def review(file):
    return Startup(file, Options(**OPTIONS)).review()


def test_kimi_k3_may_have_its_experts_in_mxfp4_and_in_ram(tmp_path):
    sizes = {"routed_expert_hidden_size": 64, "moe_intermediate_size": 64}
    folder, file = save(tmp_path, "kimi_k3", sizes, type_of=lambda name: "MXFP4" if "_exps" in name else "BF16")
    with planning_with(Offload(2, 20, 30_000)):
        plan = assert_file_matches(file, folder)
    assert any("MXFP4" in name for name in plan.weight_formats)
    assert plan.device.items["experts"] > 0


def test_kimi_k31_may_lack_a_bound_on_its_decay_and_a_bias_on_its_indexers_keys(tmp_path):
    text = SMALL["kimi_k31"].text
    changes = {
        "linear_attn_config": {name: each for name, each in text["linear_attn_config"].items() if "bound" not in name},
        "dsa_config": text["dsa_config"] | {"index_k_norm_type": "rmsnorm"},
    }
    folder, file = save(tmp_path, "kimi_k31", changes)
    assert_file_matches(file, folder)


def test_kimi_k3_may_have_fused_projections(tmp_path):
    def fuse(_, tensors):
        tensors["blk.0.attn_qkv.weight"] = np.concatenate([tensors.pop(f"blk.0.attn_{side}.weight") for side in "qkv"])

    folder, file = save(tmp_path, "kimi_k3", edit=fuse)
    assert_file_matches(file, folder)


@pytest.mark.parametrize(
    ("context", "in_every_layer", "letters"),
    [(202752, True, "FFFFFFF"), (2**20, True, "FFFSSSF"), (2**20, False, "FSFSFSS")],
    ids=["glm-5", "glm-5.2", "only-where-used"],
)
def test_older_files_of_glm_do_not_list_their_indexers(tmp_path, context, in_every_layer, letters):
    def make_older(writer, tensors):
        del writer.kv_data[0][INDEXER_TYPES]
        writer.add_context_length(context)
        first = {name: tensor for name, tensor in tensors.items() if name.startswith("blk.0.indexer.")}
        for layer in range(len(letters)) if in_every_layer else ():
            for name, tensor in first.items():
                tensors.setdefault(name.replace("blk.0.", f"blk.{layer}."), tensor)

    changes = {
        "num_hidden_layers": len(letters),
        "indexer_types": ["full" if letter == "F" else "shared" for letter in letters],
        "layer_types": None,
        "mlp_layer_types": None,
    }
    folder, file = save(tmp_path, "glm_moe_dsa", changes, edit=make_older)
    assert_file_matches(file, folder, max_model_len=256)


def test_a_file_with_only_the_layer_for_multi_token_prediction_is_refused(tmp_path):
    def keep_draft(writer, tensors):
        writer.add_block_count(5)
        writer.add_nextn_predict_layers(1)
        for name in [name for name in tensors if name.startswith("blk.")]:
            del tensors[name]
        tensors["blk.4.nextn.enorm.weight"] = tensors["output_norm.weight"]

    _, file = save(tmp_path, "glm_moe_dsa", edit=keep_draft)
    with pytest.raises(BadInputError, match="only the layers for multi-token prediction"):
        review(file)


def with_value(key, value):
    def edit(writer, _):
        add = writer.add_array if isinstance(value, list) else writer.add_uint32
        add(f"{writer.arch}.{key}", value)

    return edit


def with_copy(name, original):
    return lambda _, tensors: tensors.update({name: tensors[original]})


def lacking(*endings):
    def edit(_, tensors):
        for name in [name for name in tensors if name.endswith(endings)]:
            del tensors[name]

    return edit


@pytest.mark.parametrize(
    ("family", "edit", "cause"),
    [
        ("kimi_k3", with_value("attn_res.block_size", 0), r"plain residuals .*kimi-k3.attn_res.block_size"),
        ("kimi_k3", with_value("activation.situ_linear_beta", 0), "SiTU without a limit"),
        ("kimi_k3", without("kimi-k3.expert_latent_length"), "experts that are not latent"),
        ("kimi_k3", with_value("expert_group_count", 7), "groups of experts"),
        ("kimi_k3", with_value("expert_gating_func", 1), "softmax scores"),
        ("kimi_k3", with_value("attention.head_count_kv", [0, 1]), "head_count_kv has 2 values for 3 layers"),
        ("kimi_k3", lacking("ffn_routed_norm.weight"), "latent experts without a norm"),
        ("kimi_k3", lacking("output_res_score.weight"), "output_attn_res_proj.weight, and the checkpoint lacks it"),
        ("kimi_k3", with_copy("blk.0.ssm_g_a.weight", "blk.0.ssm_f_a.weight"), "a gate of low rank"),
        ("kimi_k3", with_copy("blk.0.attn_gate.weight", "blk.0.ssm_g.weight"), "blk.0.attn_gate.weight, for which"),
        ("kimi_k31", with_value("attention.indexer.types", [False] * 3), "layers that share an indexer"),
        ("kimi_k31", with_value("attention.indexer.kpool", 4), "kimi-k31.attention.indexer.kpool"),
        ("glm_moe_dsa", with_value("attention.indexer.block_size", 4), "glm-dsa.attention.indexer.block_size"),
        ("glm_moe_dsa", with_value("attention.indexer.types", [True] * 4), "layers.1.self_attn.indexer"),
        ("deepseek_v32", with_value("attention.indexer.types", [True, False]), "deepseek32.attention.indexer.types"),
        ("deepseek_v32", with_value("expert_gating_func", 1), "softmax"),
    ],
)
def test_what_a_file_lacks_or_misstates_is_refused_by_name(tmp_path, family, edit, cause):
    _, file = save(tmp_path, family, edit=edit)
    with pytest.raises(BadInputError, match=cause):
        review(file)
