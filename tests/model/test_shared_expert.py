"""A gated shared expert joins the resident bank if it is like the routed ones, and is else an MLP of its own."""

import pytest

from snugllm import LLM
from snugllm.spec.limits import Limits
from snugllm.spec.placement import Offload
from tests.support.checkpoints import REAL_WIDTH, changed, save_random, spec_of
from tests.support.gpus import H100
from tests.support.offload import planning_with
from tests.support.parity import assert_matches, exercise
from tests.support.tracing import launches_within

LIMITS = {"max_num_batched_tokens": 32, "max_num_seqs": 4, "kv_cache_tokens": 512, "skip_tokenizer_init": True}
EXPERT_BYTES = 3 * 64 * 32 * 4


def checkpoint(folder, shared_width=32, **save_options):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "shared_expert_intermediate_size": shared_width}
    return save_random(changed("qwen3_5_moe", **sizes), folder, **save_options)


@pytest.mark.usefixtures("restless")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("gpu_experts", "shared_width", "is_stacked"), [(2, 32, True), (0, 32, False), (2, 9, False)])
def test_it_stays_on_the_gpu_while_routed_experts_move(tmp_path, device, gpu_experts, shared_width, is_stacked):
    offload = Offload(gpu_experts, stream_threshold=20, stream_buffer=2 * EXPERT_BYTES, follows_routing=True)
    with planning_with(offload), LLM(checkpoint(tmp_path, shared_width), device=device, **LIMITS) as llm:
        assert_matches(tmp_path, "float32", *exercise(llm, [1, 40], new_tokens=8))
        program = llm.engine.runner.program
        assert not gpu_experts or program.host.mover.swaps > 10
        for resident, hosted, *_ in program.banks:
            assert hosted.routed_bytes == (7 - gpu_experts) * EXPERT_BYTES
            assert hosted.slot_of[-1] == -1
            if resident:
                assert resident.routed_bytes == gpu_experts * EXPERT_BYTES
                assert resident.slot_of[-1] == (gpu_experts if is_stacked else -1)


def test_it_joins_experts_that_are_stored_as_one_tensor(tmp_path):
    with LLM(checkpoint(tmp_path, save_original_format=False), device="cpu", **LIMITS) as llm:
        assert all(each.resident.holds_shared for each in llm.engine.runner.program.banks)
        assert_matches(tmp_path, "float32", *exercise(llm, [1, 40], new_tokens=2))


def test_in_qwen3_5_it_has_no_launch_of_its_own():
    launches = launches_within(spec_of(REAL_WIDTH["qwen3_5_moe"]), Limits(64, 8, 1024, 1024), H100).values()
    assert "gated_activation" not in {launch.name for launch in launches}
    rows = {launch.constants["LAYOUT"].rows for launch in launches if launch.name == "dense_gemv"}
    assert rows.isdisjoint({1, 2 * 512})
