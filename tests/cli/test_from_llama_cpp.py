"""`--from-command` reads llama.cpp's lines."""

import json

import pytest

from snugllm.compat.translate import Translation
from tests.support.checkpoints import REAL_WIDTH
from tests.support.launches import refusal, translate


@pytest.fixture
def model(tmp_path):
    """It has 8 layers of 16 experts, and a context of 4,096 tokens."""
    sizes = {"num_hidden_layers": 8, "num_experts": 16, "num_local_experts": 16, "max_position_embeddings": 4096}
    (tmp_path / "config.json").write_text(json.dumps(REAL_WIDTH["qwen3_moe"].to_dict() | sizes))
    return str(tmp_path / "config.json")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-ngl 99 -c 0 -t -1", {}),
        ("-ngl 0 --cpu-moe", {"device": "cpu"}),
        ("-dev none", {"device": "cpu"}),
        ("-ngl 5", {"gpu_experts": 8}),
        ("-ngl all --n-cpu-moe 2", {"gpu_experts": 12}),
        ("-ncmoe 99", {"gpu_experts": 0}),
        ("-cmoe", {"gpu_experts": 0}),
        ('-ot ".ffn_.*_exps.=CPU"', {"gpu_experts": 0}),
        ('-ot ".ffn_(up|down)_exps.=CPU"', {"gpu_experts": 5}),
        (r"-ot 'blk\.[0-3]\.=CUDA0' -ot attn=CPU,exps=CPU", {"gpu_experts": 8}),
        ("-c 2048", {"max_model_len": 2048}),
        ("--ctx_size 9999", {"max_model_len": 4096}),
        ("-c 8192 -np 4", {"max_model_len": 2048, "kv_cache_tokens": 8192, "max_num_seqs": 4}),
        ("-c 2048 -np 4 -kvu", {"max_model_len": 2048, "kv_cache_tokens": 2048, "max_num_seqs": 4}),
        ("-t 6 -a name --api-key k1,k2", {"cpu_threads": 6, "served_model_name": "name", "api_key": "k1"}),
        ("-a one,two", {"served_model_name": ["one", "two"]}),
        ("--no-cache-prompt", {"enable_prefix_caching": False}),
        ("--reasoning off", {"default_chat_template_kwargs": {"enable_thinking": False}}),
        ("--reasoning-budget 0", {"default_chat_template_kwargs": {"enable_thinking": False}}),
        ("--spec-type ngram-mod", {"speculative_config": {"method": "ngram", "optional": True}}),
        ("--reasoning auto --reasoning-format none", {"reasoning_parser": "none"}),
        ("--reasoning-effort high", {"default_chat_template_kwargs": {"reasoning_effort": "high"}}),
        (
            "-n 512 --temp 0.6 --top-k 0.0 -s 7",
            {"override_generation_config": {"max_new_tokens": 512, "temperature": 0.6, "top_k": 0, "seed": 7}},
        ),
        ("-n -1 --repeat-penalty 1.0 --dry-multiplier 0.0 --dry-base 2 --no-context-shift", {}),
        ("-fa on --jinja -ctk q8_0 -b 4096 -ts 1,1 --no-mmap", {}),
    ],
)
def test_flags(model, flags, expected):
    values, warnings = translate(f"./build/bin/llama-server -m {model} {flags}")
    assert values == {"model": model, **expected}
    assert "unknown" not in warnings


def test_flags_override_variables_and_snugs_own_override_both(model):
    line = f"LLAMA_ARG_CTX_SIZE=64 LLAMA_ARG_N_CPU_MOE=4 LLAMA_API_KEY=k llama-server -m {model} -c 128"
    values, warnings = translate(line)
    assert values == {"model": model, "max_model_len": 128, "gpu_experts": 8, "api_key": "k"}
    assert "keeps 50% of the experts in RAM, so --gpu-experts is 8" in warnings
    assert translate(line, gpu_experts=1, max_model_len=32)[0] == {"model": model, "api_key": "k"}


@pytest.mark.parametrize(
    ("flags", "name"),
    [
        ("-hf org/repo:Q8_0", "org/repo:Q8_0"),
        ("-hf org/repo", "org/repo:Q4_K_M"),
        ("-hf org/repo -hff Q2/m-Q2-00001-of-00002.gguf", "org/repo:Q2/m-Q2"),
    ],
)
def test_a_model_on_the_hub(monkeypatch, flags, name):
    monkeypatch.setattr("snugllm.checkpoint.source.quantisations_of", lambda *_: ["org/repo:Q2", "org/repo:Q4_K_M"])
    monkeypatch.setattr(Translation, "_model", lambda _: None)
    assert translate(f"llama-server {flags}")[0] == {"model": name}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--lora a.gguf", "no LoRA"),
        ("--embeddings", "only generates text"),
        ("--grammar-file g", "only from a request"),
        ("--rope-scaling yarn", "--hf-overrides"),
        ("--repeat-penalty 1.05", "--override-generation-config"),
        ("--dry-multiplier 0.8", "no such sampler"),
        ("--ignore-eos", "only from a request"),
        ("--chat-template chatml", "no named templates"),
        ("--reasoning-budget 512", "thinking_token_budget"),
        ("--ssl-key-file k", "no TLS"),
        ("-ot exps", "PATTERN=PLACE"),
        ("-ot '(=CPU'", "not a regular expression"),
        ("-ot '(a{999}){999}=CPU'", "multiply to more than"),
    ],
)
def test_refusals(model, flags, cause):
    assert cause in refusal(f"llama-server -m {model} {flags}")
