"""gpt-oss stores its experts in ways of its own. `test_families.py` and `test_ranks.py` have it too."""

import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import GptOssConfig

from snugllm import LLM, BadInputError
from snugllm.checkpoint.config import Config
from snugllm.model.families import read_model
from snugllm.model.weights import loader
from snugllm.spec.placement import Offload
from tests.support.checkpoints import REAL_WIDTH, SMALL, changed, save_random, spec_of
from tests.support.offload import planning_with
from tests.support.parity import (
    MANY_PROMPTS,
    assert_matches,
    exercise,
    generate_with_logits,
    random_prompts,
    relative_error,
)
from tests.support.writers import in_gpt_oss_mxfp4

GATE_UP = "model.layers.1.mlp.experts.gate_up_proj"

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt_oss")
    original = save_random(changed("gpt_oss", hidden_size=160, intermediate_size=96), folder / "original")
    return in_gpt_oss_mxfp4(original, folder / "mxfp4")


def load(folder, device="cpu", **options):
    limits = {"max_num_batched_tokens": 24, "max_num_seqs": 4, "kv_cache_tokens": 512}
    return LLM(folder, device=device, skip_tokenizer_init=True, **limits | options)


@on_each_device
def test_mxfp4_matches_what_transformers_decodes_it_to(mxfp4, device, capsys, monkeypatch):
    monkeypatch.setattr(loader, "MOST_READ", 3000)  # So each expert takes several reads.
    with load(mxfp4, device) as llm:
        assert set(llm.plan.weight_formats) == {"unquantised", "MXFP4"}
        assert llm.plan.device.items["weights"] < 1.1 * (mxfp4 / "model.safetensors").stat().st_size
        assert_matches(mxfp4 / "decoded", "float32", *exercise(llm, [1, 40], new_tokens=2))
    assert "no use" not in capsys.readouterr().err


def test_mxfp4_in_bfloat16(mxfp4):
    with load(mxfp4, dtype="bfloat16", max_num_seqs=20, kv_cache_tokens=2048) as llm:
        assert_matches(mxfp4 / "decoded", "bfloat16", *exercise(llm, MANY_PROMPTS, new_tokens=10))


@on_each_device
@pytest.mark.usefixtures("restless")
@pytest.mark.parametrize("gpu_experts", [0, 3])
def test_biases_go_with_experts_that_are_hosted_streamed_and_moved(mxfp4, device, gpu_experts):
    offload = Offload(gpu_experts, stream_threshold=20, stream_buffer=90_000, follows_routing=True)
    with planning_with(offload), load(mxfp4, device) as llm:
        assert_matches(mxfp4 / "decoded", "float32", *exercise(llm, [1, 40], new_tokens=8))
        assert not gpu_experts or llm.engine.runner.program.host.mover.swaps > 10


def test_preempted_requests_match(mxfp4):
    prompts = random_prompts([30, 20, 3], 211)
    with load(mxfp4, kv_cache_tokens=96) as llm:
        answers, logits = generate_with_logits(llm, prompts, new_tokens=30)
        assert llm.counters.preemptions > 0
    assert_matches(mxfp4 / "decoded", "float32", prompts, answers, logits)


def test_transposed_experts_are_quantised_on_loading_as_upright_ones_are(mxfp4, tmp_path):
    """GGUF, and other programs that quantise it, give each expert modules of its own."""
    tensors = load_file(mxfp4 / "decoded" / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        experts, _, stack = name.rpartition(".")
        modules = ["gate_proj", "up_proj"] if stack.startswith("gate_up") else ["down_proj"]
        suffix = "bias" if stack.endswith("bias") else "weight"
        for index, expert in enumerate(tensors.pop(name)):
            for turn, module in enumerate(modules):
                tensors[f"{experts}.{index}.{module}.{suffix}"] = expert.t()[turn :: len(modules)].contiguous().clone()
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text((mxfp4 / "decoded" / "config.json").read_text())

    logits = []
    for folder in (mxfp4 / "decoded", tmp_path):
        with load(folder, quantization="fp8") as llm:
            logits.append(exercise(llm, [40], new_tokens=2)[2])
    assert relative_error(*logits) < 1e-6


@pytest.mark.parametrize("suffix", ["scales", "bias"])
def test_a_stack_that_lacks_a_part_is_refused(mxfp4, tmp_path, suffix):
    tensors = load_file(mxfp4 / "model.safetensors")
    del tensors[f"{GATE_UP}_{suffix}"]
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text((mxfp4 / "config.json").read_text())
    with pytest.raises(BadInputError, match=rf"needs the tensor model\.layers\.1\.mlp\.experts\..*{suffix}"):
        load(tmp_path)


def test_dummy_weights_are_planned_alike_and_give_finite_logits(mxfp4):
    with load(mxfp4) as llm, load(mxfp4, load_format="dummy") as dummy:
        assert dummy.plan.device.items["weights"] == llm.plan.device.items["weights"]
        assert exercise(dummy, [40], new_tokens=1)[2].isfinite().all()


def test_missing_fields_have_the_defaults_of_transformers():
    whole = GptOssConfig(num_hidden_layers=3)
    with_defaults = {"head_dim", "layer_types", "sliding_window", "attention_bias", "rope_parameters", "rms_norm_eps"}
    fields = {name: value for name, value in whole.to_dict().items() if name not in with_defaults and "swi" not in name}
    assert read_model(Config(fields | {"dtype": "bfloat16"}, "the test's config")) == spec_of(whole)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_act": "gelu_pytorch_tanh"}, "the activation gelu_pytorch_tanh"),
        ({"layer_types": ["chunked_attention"] * 2}, "layers of the type chunked_attention"),
        ({"scoring_func": "sigmoid"}, "sigmoid scores"),
        ({"swiglu_limit": 0}, "swiglu_limit must be above 0"),
        ({"quantization_config": {"quant_method": "quark"}}, "quark quantisation"),
    ],
)
def test_what_snug_lacks_is_refused_by_name(changes, cause):
    with pytest.raises(BadInputError, match=cause):
        spec_of(SMALL["gpt_oss"], **changes)


@pytest.mark.gpu
def test_mxfp4_at_the_real_width(shared_memory):
    with tempfile.TemporaryDirectory() as name:
        original = save_random(REAL_WIDTH["gpt_oss"], Path(name, "original"), device="cuda", dtype=torch.bfloat16)
        folder = in_gpt_oss_mxfp4(original, Path(name, "mxfp4"))
        limits = {"max_num_batched_tokens": 640, "max_num_seqs": 8, "kv_cache_tokens": 8192}
        with load(folder, "cuda", shared_memory=shared_memory, **limits) as llm:
            run = exercise(llm, [1, 2, 17, 33, 130, 300, 1500], new_tokens=24)
        assert_matches(folder / "decoded", "bfloat16", *run, device="cuda")
