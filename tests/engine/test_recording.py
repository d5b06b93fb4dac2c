"""A recorded decode step on the CPU must give what the model's own Python does."""

import copy

import pytest
import torch

from snugllm import LLM
from tests.support.checkpoints import SMALL, save_random
from tests.support.parity import generate_with_logits, random_prompts

LIMITS = {"max_model_len": 128, "max_num_seqs": 6, "kv_cache_tokens": 1024, "skip_tokenizer_init": True}


@pytest.mark.parametrize("family", SMALL)
def test_replays_give_the_same_logits(family, tmp_path):
    """Answers end at different steps, so the batch shrinks through every recorded size."""
    with LLM(str(save_random(SMALL[family], tmp_path)), device="cpu", dtype="bfloat16", **LIMITS) as llm:
        runner = llm.engine.runner
        prompts = random_prompts([1, 2, 5, 9, 12, 14], llm.plan.model.vocab_size)
        with runner.watching(lambda *_: None):
            _, computed = generate_with_logits(llm, prompts, new_tokens=3)
        assert runner.replays == 0
        _, replayed = generate_with_logits(llm, prompts, new_tokens=3)
        assert runner.replays >= 4
    assert torch.equal(replayed, computed)


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_layers_share_their_buffers(family, tmp_path):
    sizes = []
    for layers in (6, 12):
        config = copy.deepcopy(SMALL[family])
        config.num_hidden_layers = layers
        config.save_pretrained(tmp_path / str(layers))
        with LLM(str(tmp_path / str(layers)), device="cpu", load_format="dummy", **LIMITS) as llm:
            sizes.append(llm.engine.runner.buffers.nbytes)
    assert 0 < sizes[0] == sizes[1]
