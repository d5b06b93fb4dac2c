import tempfile

import pytest
import torch

from snugllm import LLM
from tests.support.checkpoints import REAL_WIDTH, SMALL, WITH_STATES, save_random
from tests.support.parity import MANY_PROMPTS, assert_matches, exercise


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", SMALL)
def test_family_matches_transformers(tmp_path, family, dtype):
    folder = save_random(SMALL[family], tmp_path, dtype=torch.bfloat16)
    options = {"max_num_batched_tokens": 24, "kv_cache_tokens": 2048, "max_model_len": 256}
    with LLM(folder, device="cpu", dtype=dtype, skip_tokenizer_init=True, **options) as llm:
        lengths = MANY_PROMPTS if dtype == "bfloat16" else [1, 2, 17, 75]
        assert_matches(folder, dtype, *exercise(llm, lengths, new_tokens=20))


@pytest.mark.parametrize("family", ["glm4_moe_lite", "deepseek_v3"])
def test_the_latents_norms_take_the_configs_epsilon_in_glm_and_not_in_deepseek(tmp_path, family):
    folder = save_random(type(SMALL[family])(**SMALL[family].to_dict() | {"rms_norm_eps": 0.1}), tmp_path)
    with LLM(folder, device="cpu", skip_tokenizer_init=True, max_model_len=256) as llm:
        assert_matches(folder, "float32", *exercise(llm, [20], new_tokens=2))


@pytest.fixture(scope="module", params=REAL_WIDTH)
def real_width(request):
    with tempfile.TemporaryDirectory() as folder:  # Together, they would fill a disk.
        yield save_random(REAL_WIDTH[request.param], folder, device="cuda", dtype=torch.bfloat16)


@pytest.mark.gpu
def test_family_matches_transformers_at_real_width(real_width, shared_memory):
    options = {"max_num_batched_tokens": 640, "max_num_seqs": 8, "kv_cache_tokens": 8192}
    with LLM(real_width, skip_tokenizer_init=True, shared_memory=shared_memory, **options) as llm:
        # The long prompt takes three chunks. Seven requests, and later five, replay graphs with padding.
        run = exercise(llm, [1, 2, 17, 33, 130, 300, 1500], new_tokens=24)
        assert llm.engine.runner.replays >= 48
        binaries = llm.engine.runner.dispatcher.launcher.binaries.values()
        assert max(binary.metadata.shared for binary in binaries) <= (shared_memory or llm.plan.gpu.shared_memory)
    assert_matches(real_width, "bfloat16", *run, device="cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("real_width", [family for family in WITH_STATES if family in REAL_WIDTH], indirect=True)
def test_states_do_not_drift_in_a_long_prompt(real_width):
    options = {"max_num_batched_tokens": 3072, "max_num_seqs": 4, "kv_cache_tokens": 16384, "max_snapshots": 2}
    longer = {"max_position_embeddings": 16384}
    with LLM(real_width, skip_tokenizer_init=True, hf_overrides=longer, **options) as llm:
        run = exercise(llm, [8192 + 8], new_tokens=64)  # Its snapshot is of 8,192 tokens.
    assert_matches(real_width, "bfloat16", *run, device="cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("family", SMALL)
def test_family_matches_transformers_in_float32_on_gpu(tmp_path, family, shared_memory):
    folder = save_random(SMALL[family], tmp_path)
    options = {"max_num_batched_tokens": 24, "max_num_seqs": 6, "kv_cache_tokens": 1024}
    with LLM(folder, skip_tokenizer_init=True, shared_memory=shared_memory, **options) as llm:
        assert_matches(folder, "float32", *exercise(llm, [1, 2, 5, 17, 75], new_tokens=20))
