"""Experts in host memory give the logits of resident ones, whether the CPU runs them or they are streamed."""

from dataclasses import replace

import pytest

from snugllm import LLM, SamplingParams, SnugError
from snugllm.kernels import handoff
from snugllm.planner import planner
from snugllm.planner.fitting import Fitted
from snugllm.planner.ledger import add_up
from snugllm.spec.placement import Offload
from tests.support.checkpoints import SMALL, save_random
from tests.support.parity import assert_matches, exercise, generate
from tests.support.writers import WRITERS, quantise

LIMITS = {"max_num_batched_tokens": 32, "max_num_seqs": 4, "kv_cache_tokens": 512, "skip_tokenizer_init": True}
GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)


@pytest.fixture
def offloaded(monkeypatch):
    """The planner offloads only from a GPU, so this has the CPU play one."""
    fit_memory = planner.fit_memory

    def load(folder, offload):
        def forced(model, machine, options):
            limits, placement, _ = fit_memory(model, machine, options)
            placement = replace(placement, offload=offload)
            return Fitted(limits, placement, add_up(model, limits, placement, machine, options))

        monkeypatch.setattr(planner, "fit_memory", forced)
        return LLM(folder, device="cpu", **LIMITS)

    return load


@pytest.mark.parametrize(
    "offload",
    [Offload(0, 99, 1), Offload(0, 1, 1), Offload(2, 20, 30_000), Offload(4, 20, 10**6)],
    ids=["never-streamed", "one-by-one", "in-uneven-pieces", "in-one-piece"],
)
@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3"])
def test_logits_match_transformers(tmp_path, offloaded, family, offload):
    with offloaded(save_random(SMALL[family], tmp_path), offload) as llm:
        assert llm.plan.device.items["experts"] > 0
        assert ("streaming" in llm.plan.device.items) == (offload.stream_threshold < 32)
        assert_matches(tmp_path, "float32", *exercise(llm, [1, 40], new_tokens=2))


def test_layers_may_differ_in_format(tmp_path, offloaded):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32}
    original = save_random(type(SMALL["glm4_moe"])(**SMALL["glm4_moe"].to_dict() | sizes), tmp_path / "original")
    folder = quantise(original, tmp_path / "mixed", WRITERS["int4-asymmetric"](), r"2\.mlp\.experts.*weight$")
    with offloaded(folder, Offload(1, 20, 30_000)) as llm:
        assert_matches(folder / "decoded", "float32", *exercise(llm, [1, 40], new_tokens=2))


def test_an_interrupt_between_posting_and_collecting_spoils_no_later_answer(small_moe, offloaded, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with offloaded(small_moe, Offload(0, 99, 1)) as llm:
        expected = generate(llm, [[1, 2, 3]], GREEDY)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
            patch.setattr(handoff.Collect, "reference", interrupt)
            generate(llm, [[7, 8]], GREEDY)
        assert generate(llm, [[1, 2, 3]], GREEDY) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("gpu_experts", [0, 3])
def test_on_a_gpu_logits_match_transformers(tmp_path, gpu_experts):
    save_random(SMALL["deepseek_v3"], tmp_path)
    with LLM(tmp_path, gpu_experts=gpu_experts, stream_threshold=20, **LIMITS) as llm:
        assert_matches(tmp_path, "float32", *exercise(llm, [1, 40], new_tokens=4))
        assert llm.engine.runner.replays > 0


@pytest.mark.gpu
def test_a_worker_that_stalls_is_an_error(small_moe, monkeypatch):
    monkeypatch.setattr(handoff, "MOST_POLLS", 2**20)
    with LLM(small_moe, gpu_experts=0, **LIMITS) as llm:
        expected = generate(llm, [[1, 2, 3]], GREEDY)
        llm.engine.runner._worker.close()
        with pytest.raises(SnugError, match="stopped answering"):
            generate(llm, [[4, 5]], GREEDY)
        assert generate(llm, [[1, 2, 3]], GREEDY) == expected
