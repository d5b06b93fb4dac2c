import pytest

from snugllm import LLM, BadInputError
from snugllm.cli.tune import search, session
from snugllm.cli.tune.rehearsal import typical_steps
from snugllm.cli.tuned import tuning_report
from snugllm.model.hints import Hints
from snugllm.planner.buckets import plan_buckets
from snugllm.planner.plan import PlannedLaunch
from snugllm.planner.winners import load_winners, winners_file
from snugllm.spec.limits import Limits
from snugllm.spec.options import Options
from snugllm.spec.placement import Placement
from snugllm.spec.sizes import ceil_div
from snugllm.spec.step import PAGE_SIZE
from tests.support.checkpoints import SMALL, save_random
from tests.support.gpus import H100
from tests.support.parity import MANY_PROMPTS, assert_matches, exercise


@pytest.mark.parametrize(
    "limits", [Limits(40960, 256, 8192, 10**6), Limits(256, 4, 128, 256), Limits(5, 1, 1, 16)], ids=str
)
def test_typical_steps_are_ones_that_the_scheduler_could_send(limits):
    buckets = plan_buckets(limits, Placement(), H100, Hints())
    steps = list(typical_steps(limits, buckets, vocab_size=50))
    assert {step.shape.tokens for step in steps} >= {1, min(4096, limits.max_num_batched_tokens)}
    for step in steps:
        assert step.shape.tokens <= limits.max_num_batched_tokens
        assert step.shape.tokens == buckets.holding(step.shape).tokens
        assert step.shape.spans <= limits.max_num_seqs
        assert len(step.shape.long_pages) <= ceil_div(limits.max_num_batched_tokens, PAGE_SIZE)
        for span in step.spans:
            assert span.end <= limits.max_model_len
            assert len(set(span.pages)) == ceil_div(span.end, PAGE_SIZE)
            assert max(span.pages) < limits.pages


def test_the_cpu_has_nothing_to_tune(small_moe):
    with pytest.raises(BadInputError, match="timed on a GPU"):
        session.tune(str(small_moe), Options(device="cpu"))


def test_the_report_names_what_changed():
    default = PlannedLaunch("dense_gemm", "<= 64", "rows=8", {"BLOCK_M": 16, "num_warps": 4}, 0, 0, ())
    results = [session.Tuned(default, None, 1), session.Tuned(default, {"BLOCK_M": 32, "num_warps": 4}, 1.25)]
    assert tuning_report(results, "FILE").splitlines() == [
        "1 of 2 launches have a faster tile than their default.",
        "  dense_gemm [<= 64] rows=8",
        "    1.25 x: m=32, not m=16",
        "Later plans take them from FILE.",
    ]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {}),
        ("deepseek_v3", {"gpu_experts": 4, "stream_threshold": 20}),
        ("mixtral_window", {}),
        ("qwen3_5_moe", {}),
        ("glm_moe_dsa", {}),
    ],
    ids=["grouped", "latent-offloaded", "window", "delta-rule", "sparse"],
)
def test_a_model_runs_on_its_winners(tmp_path, monkeypatch, capsys, family, options):
    """So that each launch gets a winner whatever the timings, any first step counts as a gain."""

    def one_step(start, choices, usable, cost):
        name = "num_warps" if "num_warps" in choices else next(iter(choices))
        best, speed_up = search.descend(start, {name: choices[name]}, usable, cost)
        other = usable([{**start, name: next(value for value in choices[name][1:] if value != start[name])}])
        return (best if best != start or not other else other[0]), speed_up

    monkeypatch.setattr(session, "descend", one_step)
    options |= {"dtype": "bfloat16", "max_num_batched_tokens": 24, "max_num_seqs": 4, "kv_cache_tokens": 2048}
    options["max_snapshots"] = len(MANY_PROMPTS)
    folder = save_random(SMALL[family], tmp_path / "model")
    tuned = session.tune(str(folder), Options(**options))
    assert "another result" not in capsys.readouterr().err
    assert {each.default.kernel for each in tuned.values()} >= {"expert_gemm", "gate_up_gemv", "down_gemv"}
    with LLM(folder, skip_tokenizer_init=True, **options) as llm:
        taken = {key: launch.tile for key, launch in llm.plan.launches.items() if launch.tuned}
        assert taken == load_winners(llm.plan.gpu) != {}, winners_file().read_text()
        assert_matches(folder, "bfloat16", *exercise(llm, MANY_PROMPTS, new_tokens=20))
