"""Quantised models at their published widths, with dummy weights, on a GPU."""

import pytest
import torch

from snugllm import LLM
from tests.support.parity import generate_with_logits, random_prompts, relative_error
from tests.support.published import save_config

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("cache", ["auto", "fp8"])
@pytest.mark.parametrize(
    ("model", "weights"), [("GLM-4.7", "fp8-channel"), ("DeepSeek-V3", "fp8-block"), ("Kimi-K2", "int4-experts")]
)
def test_a_prompt_and_then_another_on_its_cached_prefix(tmp_path, model, weights, cache, shared_memory):
    save_config(tmp_path, model, weights, num_hidden_layers=3)
    options = {"kv_cache_dtype": cache, "shared_memory": shared_memory, "kv_cache_tokens": 4096, "max_num_seqs": 8}
    with LLM(tmp_path, load_format="dummy", skip_tokenizer_init=True, max_num_batched_tokens=2048, **options) as llm:
        prompt = random_prompts([2209], llm.plan.model.vocab_size)[0]
        (first,), fresh = generate_with_logits(llm, [prompt], new_tokens=8)
        assert llm.counters.cached_tokens == 0
        # One new token on the cache, and then a few. Each ends where the first request has been.
        for answered in (0, 4):
            _, cached = generate_with_logits(llm, [prompt + first[:answered]], new_tokens=2)
            assert relative_error(cached[0], fresh[answered]) < 6e-2
        assert llm.counters.cached_tokens == 2 * 2208
        assert torch.isfinite(fresh).all()
        binaries = llm.engine.runner.dispatcher.launcher.binaries.values()
        assert max(binary.metadata.shared for binary in binaries) <= (shared_memory or llm.plan.gpu.shared_memory)
