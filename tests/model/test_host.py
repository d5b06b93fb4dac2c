"""Experts in host memory give the logits of resident ones, whether the CPU runs them or they are streamed."""

from dataclasses import replace

import pytest
import torch

from snugllm import LLM, SamplingParams, SnugError
from snugllm.kernels import native
from snugllm.kernels.copy_rows import CopyRows
from snugllm.kernels.experts import handoff
from snugllm.model.experts import mover, streamed
from snugllm.model.memory import arena
from snugllm.planner.trace import trace_memory
from snugllm.spec.placement import Offload
from tests.support.checkpoints import REAL_WIDTH, SMALL, save_random
from tests.support.offload import planning_with
from tests.support.parity import assert_matches, exercise, generate, random_prompts
from tests.support.writers import WRITERS, quantise

LIMITS = {"max_num_batched_tokens": 32, "max_num_seqs": 4, "kv_cache_tokens": 512, "skip_tokenizer_init": True}
GREEDY = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)


def offloaded(folder, offload, device="cpu", **options):
    with planning_with(offload):
        return LLM(folder, device=device, **LIMITS | options)


def caching(gpu_experts, stream_threshold=20, stream_buffer=30_000):
    return Offload(gpu_experts, stream_threshold, stream_buffer, follows_routing=True, fetch_cost=0.8)


def have_moved(llm):
    tables = [each.resident.slot_of[: each.twice].tolist() for each in llm.engine.runner.program.banks]
    return any(table != list(range(len(table))) for table in tables)


@pytest.fixture
def skipping(monkeypatch):
    """Even a small model's cached experts are left out of the streams."""
    monkeypatch.setattr(streamed, "_WORTH_SKIPPING", 1024)


def swaps(llm):
    return llm.engine.runner.program.host.mover.swaps


@pytest.mark.parametrize(
    "offload",
    [Offload(0, 99, 1), Offload(0, 1, 1), Offload(2, 20, 30_000), Offload(4, 20, 10**6)],
    ids=["never-streamed", "one-by-one", "in-uneven-pieces", "in-one-piece"],
)
@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3"])
def test_logits_match_transformers(tmp_path, family, offload):
    with offloaded(save_random(SMALL[family], tmp_path), offload) as llm:
        assert llm.plan.device.items["experts"] > 0
        assert ("streaming" in llm.plan.device.items) == (offload.stream_threshold < 32)
        assert_matches(tmp_path, "float32", *exercise(llm, [1, 40], new_tokens=2))


@pytest.mark.parametrize("offload", [Offload(2, 20, 30_000, follows_routing=True), caching(2)], ids=["once", "cached"])
def test_layers_may_differ_in_format_and_move(tmp_path, restless, skipping, offload):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32}
    original = save_random(type(SMALL["glm4_moe"])(**SMALL["glm4_moe"].to_dict() | sizes), tmp_path / "original")
    folder = quantise(original, tmp_path / "mixed", WRITERS["int4-asymmetric"](), r"2\.mlp\.experts.*weight$")
    with offloaded(folder, offload) as llm:
        assert_matches(folder / "decoded", "float32", *exercise(llm, [1, 40], new_tokens=8))
        assert have_moved(llm) if offload.caches_experts else swaps(llm) > 10


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "qwen3_5_moe"])
def test_cached_experts_match_transformers(tmp_path, family, skipping):
    with offloaded(save_random(SMALL[family], tmp_path), caching(2), max_snapshots=4) as llm:
        assert_matches(tmp_path, "float32", *exercise(llm, [1, 40], new_tokens=8))
        assert have_moved(llm)


def test_an_interrupt_between_admitting_and_fetching_spoils_no_later_answer(small_moe, monkeypatch):
    copy = CopyRows.reference

    def interrupted(self, out):
        if self.moves[0]:
            raise KeyboardInterrupt
        copy(self, out)

    with offloaded(small_moe, caching(3)) as llm:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
            patch.setattr(CopyRows, "reference", interrupted)
            generate(llm, random_prompts([2] * 30, vocab_size=50), GREEDY)
        assert_matches(small_moe, "float32", *exercise(llm, [1, 40], new_tokens=2))


def test_the_slow_path_says_so_and_matches(small_moe, monkeypatch):
    monkeypatch.setattr(native, "available", lambda: False)
    with offloaded(small_moe, Offload(1, 20, 30_000), kv_cache_tokens=496) as llm:
        assert any("slow path" in warning for warning in llm.plan.warnings)
        assert {backend.name for backend in llm.plan.backends.values()} == {"torch"}
        assert_matches(small_moe, "float32", *exercise(llm, [1, 40], new_tokens=2))


@pytest.mark.parametrize("done", [1, 2, 7])
def test_an_interrupt_during_a_swap_loses_no_expert(small_moe, restless, monkeypatch, done):
    carry_out = mover.Mover._carry_out

    def interrupted(self):
        monkeypatch.setattr(mover.Mover, "_carry_out", carry_out)
        for _ in range(done):
            self._journal.popleft()()
        self._journal[0]()  # It is still in the journal.
        raise KeyboardInterrupt

    with offloaded(small_moe, Offload(2, 20, 30_000, follows_routing=True)) as llm:
        monkeypatch.setattr(mover.Mover, "_carry_out", interrupted)
        with pytest.raises(KeyboardInterrupt):
            generate(llm, [[1, 2, 3]], replace(GREEDY, max_tokens=12))
        assert_matches(small_moe, "float32", *exercise(llm, [1, 40], new_tokens=2))


def test_an_interrupt_between_posting_and_collecting_spoils_no_later_answer(small_moe, monkeypatch):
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
@pytest.mark.parametrize("pinned", [True, False])
def test_on_a_gpu_logits_match_transformers(tmp_path, gpu_experts, pinned, monkeypatch, capfd):
    if not pinned:  # The driver refuses flags that it does not know.
        register = torch.cuda.cudart().cudaHostRegister
        monkeypatch.setattr(
            torch.cuda.cudart(), "cudaHostRegister", lambda start, size, _: register(start, size, 2**20)
        )
    save_random(SMALL["deepseek_v3"], tmp_path)
    with LLM(tmp_path, gpu_experts=gpu_experts, stream_threshold=20, **LIMITS) as llm:
        assert_matches(tmp_path, "float32", *exercise(llm, [1, 40], new_tokens=4))
        assert llm.engine.runner.replays > 0
        assert llm.plan.speeds.measured
    assert ("would not pin" in capfd.readouterr().err) != pinned


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_on_a_gpu_no_some_and_all_experts_agree_at_real_width(tmp_path, restless, dtype):
    config = type(REAL_WIDTH["qwen3_moe"])(**REAL_WIDTH["qwen3_moe"].to_dict() | {"vocab_size": 5000})
    save_random(config, tmp_path, device="cuda", dtype=torch.bfloat16)
    limits = {"max_num_batched_tokens": 640, "max_num_seqs": 8, "kv_cache_tokens": 4096, "dtype": dtype}
    for offload in (
        Offload(0, 100, 2**27),
        Offload(40, 100, 2**27, follows_routing=True),
        caching(40, 100, 2**27),
        None,
    ):
        with offloaded(tmp_path, offload, "cuda", **limits) as llm:
            run = exercise(llm, [1, 2, 17, 33, 130, 900], new_tokens=24)
            assert llm.engine.runner.replays >= 48
            if offload and offload.follows_routing:
                assert have_moved(llm) if offload.caches_experts else swaps(llm) > 100
        assert_matches(tmp_path, dtype, *run, device="cuda")


@pytest.mark.gpu
def test_on_a_gpu_experts_move_while_the_host_runs_ahead(small_moe, restless):
    prompts, params = random_prompts([3, 25, 60, 9, 31, 2, 70], vocab_size=50), replace(GREEDY, max_tokens=40)
    with offloaded(small_moe, None, "cuda") as llm:
        expected = generate(llm, prompts, params)
    with offloaded(small_moe, Offload(2, 20, 30_000, follows_routing=True), "cuda") as llm:
        assert generate(llm, prompts, params) == expected
        assert swaps(llm) > 20
    with offloaded(small_moe, caching(3), "cuda") as llm:
        assert generate(llm, prompts, params) == expected
        assert have_moved(llm)


@pytest.mark.gpu
def test_on_a_gpu_a_cache_that_cannot_reach_ram_stays_as_it_is(small_moe, monkeypatch):
    monkeypatch.setattr(arena.Arena, "pin", lambda self, line: line not in self.regions)
    with offloaded(small_moe, caching(2), "cuda") as llm:
        assert_matches(small_moe, "float32", *exercise(llm, [1, 40], new_tokens=4))
        assert not have_moved(llm)


@pytest.fixture
def each_tensor_a_piece(monkeypatch):
    """The planner remembers its traces, whose sizes depend on the pieces."""
    monkeypatch.setattr(arena, "_PINNED_PIECE", 1)
    trace_memory.cache_clear()
    yield
    trace_memory.cache_clear()


@pytest.mark.gpu
def test_on_a_gpu_experts_that_are_pinned_in_pieces_stream_and_move(small_moe, restless, each_tensor_a_piece):
    with offloaded(small_moe, Offload(2, 20, 30_000, follows_routing=True), "cuda") as llm:
        program = llm.engine.runner.program
        assert len(program.weights.arena.regions["experts"]._pinned) > 1
        assert_matches(small_moe, "float32", *exercise(llm, [1, 40], new_tokens=8))
        assert swaps(llm) > 0


@pytest.mark.gpu
def test_a_worker_that_stalls_is_an_error(small_moe, monkeypatch):
    monkeypatch.setattr(handoff, "MOST_POLLS", 2**20)
    with LLM(small_moe, gpu_experts=0, **LIMITS) as llm:
        expected = generate(llm, [[1, 2, 3]], GREEDY)
        monkeypatch.setattr(llm.engine.runner.offloading.worker, "expect", lambda jobs: None)
        with pytest.raises(SnugError, match="stopped answering"):
            generate(llm, [[4, 5]], GREEDY)
        assert generate(llm, [[1, 2, 3]], GREEDY) == expected
