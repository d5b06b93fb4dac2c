"""On the real engine, prompts that come back from RAM give transformers' logits."""

import random

import pytest
import torch

from snugllm import LLM, SamplingParams
from tests.support import newest
from tests.support.checkpoints import SMALL, save_random
from tests.support.parity import (
    DEVICES,
    assert_evicted_prompts_return,
    assert_matches,
    generate,
    random_prompts,
    serve_random_traffic,
)

OPTIONS = {"kv_cache_tokens": 96, "max_num_seqs": 3, "max_snapshots": 1, "skip_tokenizer_init": True}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["qwen3_moe", "glm_moe_dsa", "gpt_oss", "qwen3_5_moe", *newest.SMALL])
def test_evicted_prompts_return_and_survive_cancellations_and_preemptions(tmp_path, family, device):
    with LLM(save_random(SMALL[family], tmp_path), host_cache="8MiB", **OPTIONS, **device) as llm:
        assert_evicted_prompts_return(llm, tmp_path)
        run = serve_random_traffic(llm, random.Random(1))
        assert llm.counters.preemptions > 0
        llm.engine.scheduler.cache.check()
    assert_matches(tmp_path, "float32", *run)


@pytest.mark.gpu
def test_a_gpu_has_one_by_default_and_does_without_if_the_driver_will_not_pin_it(small_moe, monkeypatch, capfd):
    def cached_tokens():
        with LLM(small_moe, **OPTIONS) as llm:
            for prompt in random_prompts([90, 90], vocab_size=50) * 2:
                generate(llm, [prompt], SamplingParams(max_tokens=1))
            return llm.counters.cached_tokens

    assert cached_tokens() == 2 * 80
    register = torch.cuda.cudart().cudaHostRegister  # It refuses flags that it does not know.
    monkeypatch.setattr(torch.cuda.cudart(), "cudaHostRegister", lambda start, size, _: register(start, size, 2**20))
    assert cached_tokens() == 0
    assert "would not pin the prefix cache" in capfd.readouterr().err
