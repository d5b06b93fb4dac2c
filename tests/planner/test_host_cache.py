"""The prefix cache in RAM is a line of the ledger, and by default it costs a model nothing."""

import pytest

from snugllm import BadInputError
from snugllm.planner.host_cache import LISTED_PAGE
from snugllm.planner.planner import plan_memory
from snugllm.planner.survey import store_sizes
from snugllm.spec.machine import Machine
from snugllm.spec.options import Options
from snugllm.spec.sizes import GIB
from tests.support.checkpoints import REAL_WIDTH, spec_of
from tests.support.gpus import H100, RTX_4090

PAGED = spec_of(REAL_WIDTH["qwen3_moe"], num_hidden_layers=48, max_position_embeddings=40960)
HYBRID = spec_of(REAL_WIDTH["qwen3_5_moe"])


def plan(model=PAGED, gpu=RTX_4090, ram=128, **options):
    return plan_memory("model", model, Machine(gpu, ram * GIB), Options.parse(**options))


@pytest.mark.parametrize(("gpu", "ram", "ranks"), [(RTX_4090, 43, 1), (RTX_4090, 128, 1), (H100, 64, 2)])
def test_by_default_it_takes_a_quarter_of_the_ram_that_is_left_and_changes_nothing_else(gpu, ram, ranks):
    default, off = (plan(PAGED, gpu, ram, tensor_parallel_size=ranks, host_cache=size) for size in (None, 0))
    assert off.host.items["prefix_cache"] == 0
    assert 0.2 * off.host.spare < default.host.items["prefix_cache"] <= off.host.spare / 4
    assert default.fits
    assert (default.limits.without_ram_cache, default.placement) == (off.limits, off.placement)
    assert default.devices == off.devices


def test_by_default_it_is_no_larger_than_it_is_worth():
    small = plan(ram=2048, kv_cache_tokens=4096)
    assert small.limits.ram_pages == pytest.approx(8 * small.limits.pages, abs=1)
    assert 63 * GIB < plan(gpu=H100, ram=2048).host.items["prefix_cache"] <= 64 * GIB


@pytest.mark.parametrize("gpu", [H100, None], ids=["gpu", "cpu"])
def test_a_given_size_is_shared_between_pages_and_snapshots(gpu):
    made = plan(HYBRID, gpu, host_cache="3GiB")
    sizes = store_sizes(made.model, made.limits.max_model_len)
    line = (made.host if gpu else made.device).items["prefix_cache"]
    assert line == made.limits.ram_pages * (sizes.page + LISTED_PAGE) + made.limits.ram_snapshots * sizes.state
    assert 3 * GIB - 2 * sizes.page < line <= 3 * GIB
    assert made.limits.ram_snapshots == 3 * GIB // 2 // sizes.state


def test_a_size_that_does_not_fit_is_refused_with_the_fix():
    made = plan(host_cache="120GiB")
    assert not made.fits
    assert "--host-cache left out" in made.problems[0].fix


@pytest.mark.parametrize("options", [{"host_cache": "1MiB"}, {"host_cache": "1GiB", "enable_prefix_caching": False}])
def test_a_size_that_has_no_effect_gets_a_note(options):
    made = plan(**options)
    assert made.host.items["prefix_cache"] == 0
    assert any("--host-cache has no effect" in warning for warning in made.warnings)


def test_a_cpu_and_a_decode_node_have_none():
    assert plan(HYBRID, gpu=None).limits.ram_pages == plan(role="decode").limits.ram_pages == 0
    with pytest.raises(BadInputError, match="decode node"):
        plan(role="decode", host_cache="1GiB")


def test_a_size_without_its_unit_is_refused():
    with pytest.raises(BadInputError, match="32GiB"):
        Options.parse(host_cache=32)


@pytest.mark.parametrize(
    ("gpu", "gpus", "caches_experts"), [(H100, 4, False), (RTX_4090, 2, False), (RTX_4090, 1, True)]
)
def test_a_server_for_each_gpu_fits_if_they_all_start_at_once(gpu, gpus, caches_experts):
    made = plan_memory("model", PAGED, Machine(gpu, 100 * GIB, gpus_sharing_ram=gpus), Options())
    assert made.limits.ram_pages
    assert made.caches_experts == caches_experts
    assert gpus * made.host.total <= 100 * GIB
