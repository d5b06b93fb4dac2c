"""A request whose activations overflow fails alone, and leaves nothing behind for others to trip over."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from snugllm import LLM, NotFiniteError, SamplingParams
from tests.support.checkpoints import SMALL, save_random
from tests.support.parity import generate, generate_beside_failure, random_prompts
from tests.support.server import HTTP, idle_metrics, serving

POISON = 200
GREEDY = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True, logit_bias={POISON: -100})
ON_GPU = {"device": "cuda", "gpu_memory": "8GiB"}


def save_poisoned(family, folder, value=torch.inf):
    """A model that is sound, but for one token's embedding."""
    save_random(SMALL[family], folder)
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][POISON] = value
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3", "qwen3_5_moe", "gpt_oss"])
@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"device": "cpu"}, id="cpu"),
        pytest.param(ON_GPU, id="gpu", marks=pytest.mark.gpu),
        pytest.param(ON_GPU | {"gpu_experts": 1}, id="experts-in-ram", marks=pytest.mark.gpu),
    ],
)
def test_others_are_untouched_in_the_same_steps_and_on_the_same_pages(tmp_path, family, options):
    folder = save_poisoned(family, tmp_path)
    limits = {"max_model_len": 128, "max_num_seqs": 4, "kv_cache_tokens": 256}
    shared, *others = random_prompts([40, 3, 21], POISON)
    others.append([*shared, 5])
    with LLM(folder, dtype="float32", skip_tokenizer_init=True, **limits, **options) as llm:
        expected = generate(llm, others, GREEDY)
        llm.engine.reset()
        assert generate_beside_failure(llm, [*shared, POISON], others, GREEDY) == expected

        for prompt in ([POISON], [1, POISON] * 60):  # The pages that are freed last are taken first.
            with pytest.raises(NotFiniteError, match="NaN or infinite"):
                generate(llm, [prompt], SamplingParams(max_tokens=3, logprobs=2, presence_penalty=1))
        assert generate(llm, others, GREEDY) == expected


def test_one_nan_among_the_logits_fails_the_request(tmp_path):
    save_random(SMALL["qwen3_moe"], tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    weights["lm_head.weight"][POISON, 0] = torch.nan
    save_file(weights, tmp_path / "model.safetensors")
    with LLM(tmp_path, device="cpu", skip_tokenizer_init=True) as llm:
        for params in (
            SamplingParams(temperature=0),
            SamplingParams(max_tokens=1, prompt_logprobs=0),
            SamplingParams(top_p=0.5),
        ):
            with pytest.raises(NotFiniteError, match="NaN or infinite"):
                generate(llm, [[1, 2, 3]], params)


def test_an_overflow_gets_500_with_the_cause_and_its_pages_are_not_cached(tmp_path):
    folder = save_poisoned("qwen3_moe", tmp_path, value=1e6)
    with serving(folder, "--device", "cpu", "--dtype", "float16", "--skip-tokenizer-init") as server:
        url = f"{server.url}/v1/completions"
        reply = HTTP.post(url, json={"prompt": [7] * 40 + [POISON]})
        assert reply.status_code == 500
        assert "--dtype bfloat16" in reply.json()["error"]["message"]
        assert "NaN or infinite" in HTTP.post(url, json={"prompt": [POISON], "stream": True}).text

        usage = HTTP.post(url, json={"prompt": [7] * 41, "max_tokens": 1}).json()["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == 0
        assert idle_metrics(server.url)["request_success_total"] == 3
