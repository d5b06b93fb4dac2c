"""The plan's promises, on a GPU. These measure free memory, so nothing else may be using the card."""

import random

import psutil
import pytest
import torch
import triton

from snugllm import LLM, SamplingParams
from snugllm.engine.startup.probe import probe
from snugllm.spec.catalogue import known_gpus
from snugllm.spec.options import Options
from tests.support.checkpoints import REAL_WIDTH
from tests.support.drafters import draft_in_turn, save_real_width_pair
from tests.support.parity import generate, random_prompts
from tests.support.published import FORMATS
from tests.support.workspace import watch_workspace

pytestmark = pytest.mark.gpu

HEAVY = SamplingParams(top_k=50, top_p=0.9, repetition_penalty=1.2, max_tokens=12, ignore_eos=True)


@pytest.fixture
def compiles(monkeypatch):
    """Names of the kernels that a launch had to build, or to fetch from the cache on disk."""
    events = {"built": [], "fetched": []}

    def listen(*, src, cache_hit, **_):
        events["fetched" if cache_hit else "built"].append(src.name)

    monkeypatch.setattr(triton.knobs.compilation, "listener", listen)
    return events


@pytest.fixture
def dummy(tmp_path, request):
    REAL_WIDTH[getattr(request, "param", "qwen3_moe")].save_pretrained(tmp_path)
    return lambda **options: LLM(tmp_path, load_format="dummy", skip_tokenizer_init=True, dtype="bfloat16", **options)


@pytest.mark.parametrize(
    ("dummy", "weights", "cache"),
    [
        ("qwen3_moe", "bf16", "auto"),
        ("deepseek_v3", "fp8-block", "fp8"),
        ("qwen3_window", "bf16", "auto"),
        ("minimax_m2", "fp8-block", "auto"),
        ("qwen3_moe", "nvfp4", "fp8"),
        ("qwen3_next", "bf16", "auto"),
        ("qwen3_5_moe", "bf16", "auto"),
        ("gpt_oss", "mxfp4", "auto"),
        ("gemma4", "bf16", "auto"),
    ],
    indirect=["dummy"],
)
def test_worst_load_compiles_nothing_and_stays_within_the_plan(dummy, weights, cache, shared_memory, compiles):
    quantisation = {"quant_method": "mxfp4"} if weights == "mxfp4" else FORMATS[weights]
    formats = {"hf_overrides": {"quantization_config": quantisation}, "kv_cache_dtype": cache}
    with dummy(gpu_memory="8GiB", shared_memory=shared_memory, **formats) as llm:
        assert_worst_load_is_planned(llm, compiles)


@pytest.mark.parametrize(
    ("method", "family"), [("mtp", "qwen3_5_moe"), ("eagle3", "gpt_oss"), ("dflash", "glm4_moe_lite")]
)
def test_worst_load_with_a_drafter(method, family, tmp_path, compiles):
    drafter = save_real_width_pair(method, family, tmp_path)
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "dtype": "bfloat16", "gpu_memory": "8GiB"}
    with LLM(tmp_path, speculative_config=drafter, **options) as llm:
        draft_in_turn(llm.engine.scheduler, llm.plan.limits, list(llm.plan.limits.rows_by_drafts))
        assert_worst_load_is_planned(llm, compiles)
        assert llm.counters.draft_tokens > 1000


@pytest.mark.parametrize("dummy", ["qwen3_moe", "qwen3_5_moe"], indirect=True)
def test_worst_load_with_both_caches_full_stays_within_both_memories(dummy, compiles):
    limits = {"kv_cache_tokens": 16384, "max_num_batched_tokens": 2048, "max_num_seqs": 32, "max_snapshots": 4}
    with dummy(gpu_experts=40, host_cache=0, **limits) as llm:
        gpu_memory = int(llm.plan.device.total / 0.95)

    with dummy(gpu_memory=gpu_memory, host_cache="384MiB", **limits) as llm:
        assert llm.plan.caches_experts
        vocabulary = range(1000)
        while llm.counters.prompt_tokens < 16384 + 16 * llm.plan.limits.ram_pages:
            generate(llm, [random.choices(vocabulary, k=4000) for _ in range(8)], HEAVY)
        assert_worst_load_is_planned(llm, compiles)
        resident = psutil.Process().memory_info().rss
        print(dict(llm.plan.host.items), resident)
        assert resident <= llm.plan.host.total


def assert_worst_load_is_planned(llm, compiles):
    assert compiles["fetched"]
    compiles["built"].clear()
    compiles["fetched"].clear()
    limits, items = llm.plan.limits, llm.plan.device.items
    workspace = watch_workspace()
    for lengths in (
        [limits.max_model_len - 12] * 5 + [30] * 300,
        [2],
        [5, 1],
        [40],
        [300],
        [513],
        [1] * 70,
        [15] * 256,
        [17] * 256,
    ):
        answers = generate(llm, random_prompts(lengths, 1000, seed=len(lengths)), HEAVY)
        assert [len(answer) for answer in answers] == [12] * len(lengths)

    assert compiles == {"built": [], "fetched": []}
    assert workspace() <= items["workspace"]
    free, total = torch.cuda.mem_get_info()
    print(dict(items), workspace(), torch.cuda.memory_reserved(), total - free)
    assert total - free <= llm.plan.device.total <= 0.95 * 8 * 2**30


def test_runtime_runs_the_binaries_that_the_planner_built(dummy, compiles, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "empty"))
    with dummy(kv_cache_tokens=256, max_num_batched_tokens=4, hf_overrides={"moe_intermediate_size": 64}) as llm:
        assert len(compiles["built"]) == len(llm.plan.launches)


def test_the_probe_agrees_with_the_catalogue():
    gpu = probe(Options()).gpu
    twins = [
        each for each in known_gpus().values() if abs(each.memory / gpu.memory - 1) < 0.02 and each.arch == gpu.arch
    ]
    if not twins:
        pytest.skip("the catalogue lacks this card")
    assert any((each.shared_memory, each.unified) == (gpu.shared_memory, gpu.unified) for each in twins)
    assert any(0.5 < gpu.bandwidth / each.bandwidth < 1.2 for each in twins)  # PCIe cards are slower.


def test_steps_never_wait_for_the_gpu(dummy):
    with dummy(kv_cache_tokens=4096) as llm:
        torch.cuda.set_sync_debug_mode("error")  # Waiting on an event, as the engine does a step late, is allowed.
        try:
            assert len(generate(llm, random_prompts([3, 200], 1000), HEAVY)[0]) == 12
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("dummy", "options"),
    [("qwen3_moe", {}), ("deepseek_v2", {}), ("qwen3_moe", {"gpu_experts": 8, "stream_threshold": 100})],
    ids=["grouped", "latent", "experts-in-ram"],
    indirect=["dummy"],
)
def test_every_step_of_up_to_2048_tokens_replays_a_graph(dummy, options):
    scored = SamplingParams(max_tokens=4, logprobs=2, prompt_logprobs=2, ignore_eos=True)
    with dummy(kv_cache_tokens=16384, max_num_batched_tokens=2048, max_num_seqs=64, **options) as llm:
        for lengths in ([3] * 40 + [4000], [700], [90, 2]):
            generate(llm, random_prompts(lengths, 1000, seed=len(lengths)), scored)
        assert llm.engine.runner.replays == llm.counters.steps


def test_dropping_an_llm_frees_its_memory(dummy):
    dummy(kv_cache_tokens=4096).close()
    before = torch.cuda.memory_reserved()
    llm = dummy(kv_cache_tokens=4096)
    generate(llm, [[1, 2, 3]], HEAVY)
    assert torch.cuda.memory_reserved() > before + 2**30
    del llm
    assert torch.cuda.memory_reserved() <= before
