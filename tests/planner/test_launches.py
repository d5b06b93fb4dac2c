"""Every kernel compiles and fits."""

import importlib
import pkgutil
import re
from dataclasses import replace

import pytest
import torch
from triton.runtime import JITFunction

from snugllm import kernels
from snugllm.kernels.codecs import CODECS
from snugllm.model.drafters.mtp import MtpSpec
from snugllm.model.drafters.ngram import NgramSpec
from snugllm.planner.peak import PeakMemory
from snugllm.spec.machine import Machine
from snugllm.spec.options import Options
from snugllm.spec.placement import Offload
from snugllm.spec.quantisation import Quantisation
from snugllm.spec.sizes import GIB
from tests.support.checkpoints import REAL_WIDTH, SMALL, spec_of
from tests.support.gpus import H100, RTX_4090
from tests.support.offload import planning_with
from tests.support.published import FORMATS
from tests.support.tracing import make_plan
from tests.support.writers import WRITERS

WIDE = spec_of(REAL_WIDTH["qwen3_moe"], mlp_only_layers=[0])  # with a dense layer
AWKWARD = spec_of(SMALL["qwen3_moe"])
LATENT = spec_of(REAL_WIDTH["deepseek_v2"], quantization_config=FORMATS["fp8-block"])
NARROW_LATENT = spec_of(
    REAL_WIDTH["deepseek_v2"], num_hidden_layers=1, qk_nope_head_dim=64, quantization_config=FORMATS["int4"]
)
SMALL_IN_BLOCKS = spec_of(SMALL["llama"], hidden_size=64, head_dim=16, num_hidden_layers=1)
HYBRID = spec_of(
    SMALL["qwen3_5_moe"],
    hidden_size=64,
    linear_value_head_dim=16,
    moe_intermediate_size=64,
    shared_expert_intermediate_size=64,
    quantization_config=FORMATS["nvfp4"],
)
MICROSCALED = spec_of(
    SMALL["qwen3_moe"],
    hidden_size=64,
    head_dim=32,
    moe_intermediate_size=64,
    mlp_only_layers=[],
    decoder_sparse_step=1,
    num_hidden_layers=1,
    quantization_config=WRITERS["mxfp4"]().config,
)
PACKED_TABLE = replace(
    SMALL_IN_BLOCKS,
    quantisation=Quantisation.of_types({SMALL_IN_BLOCKS.embedding: "Q8_0", "model.layers.0.self_attn.k_scale": "F32"}),
)


def plan(model, gpu, **options):
    return make_plan("model", model, Machine(gpu, 64 * GIB), Options(**options))


def all_kernels():
    """The Triton functions that no other one calls."""
    modules = [importlib.import_module(m.name) for m in pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}.")]
    of_codecs = [getattr(codec, name) for codec in CODECS.values() for name in dir(codec)]
    members = of_codecs + [value for module in modules for value in vars(module).values()]
    functions = [value for value in members if isinstance(value, JITFunction)]
    calls = set(re.findall(r"(?<!def )\b(\w+)\(", "".join(each.src for each in functions)))
    calls |= {
        each.__name__ for each in of_codecs if isinstance(each, JITFunction)
    }  # Kernels have other names for these.
    return {each.__name__.removeprefix("_") for each in functions if each.__name__ not in calls}


def plan_with_cached_experts(gpu):
    with planning_with(Offload(2, 8, 2**26, follows_routing=True, fetch_cost=2.0)):
        return plan(spec_of(REAL_WIDTH["qwen3_moe"], num_hidden_layers=2), gpu, max_num_batched_tokens=8)


@pytest.mark.parametrize("gpu", [RTX_4090, H100], ids=lambda gpu: gpu.arch)
def test_every_kernel_compiles_and_fits(gpu):
    plans = [
        plan(WIDE, gpu),
        plan(WIDE, gpu, gpu_experts=0, max_num_batched_tokens=1),
        plan_with_cached_experts(gpu),
        plan(LATENT, gpu, max_num_batched_tokens=32),
        plan(AWKWARD, gpu, dtype="float32", max_num_batched_tokens=4),
        plan(spec_of(SMALL["minimax_m2"]), gpu, tensor_parallel_size=2, max_num_batched_tokens=1),
        plan(spec_of(SMALL["gemma4"]), gpu, max_num_batched_tokens=2),
        plan(NARROW_LATENT, gpu, attention_backend="cudnn", max_num_batched_tokens=1024),
        plan(
            replace(PACKED_TABLE, drafter=NgramSpec(shortest=1, longest=3)),
            gpu,
            kv_cache_dtype="fp8",
            max_num_batched_tokens=2,
        ),
        plan(
            replace(HYBRID, drafter=MtpSpec(mtp=HYBRID.mtp, drafts=1, quantisation=HYBRID.quantisation)),
            gpu,
            max_num_batched_tokens=16,
            max_num_seqs=1,
        ),
        plan(MICROSCALED, gpu, max_num_batched_tokens=32, max_num_seqs=1),
        plan(spec_of(SMALL["kimi_k31"]), gpu, max_num_batched_tokens=1),
        plan(spec_of(SMALL["deepseek_v4"]), gpu, max_num_batched_tokens=8, max_num_seqs=1),
        plan(spec_of(SMALL["qwen4_exp"]), gpu, max_num_batched_tokens=8, max_num_seqs=1),
    ]
    assert all(made.fits and made.kernels_checked for made in plans)
    launches = [launch for made in plans for launch in made.launches.values()]
    assert {launch.kernel for launch in launches} == all_kernels() - (
        set() if gpu.has_warp_group_matmuls else {"deal_inputs"}
    )
    assert max(launch.shared_memory for launch in launches) <= gpu.shared_memory


def test_with_no_experts_on_the_gpu_and_no_streaming_no_expert_kernel_is_launched():
    launches = plan(WIDE, H100, gpu_experts=0, max_num_batched_tokens=1).launches.values()
    assert not {"gate_up_gemv", "expert_gemm"} & {launch.kernel for launch in launches}


def test_launches_overlap_only_where_the_gpu_can():
    def overlapping(gpu):
        return {launch.kernel for launch in plan(WIDE, gpu).launches.values() if launch.tile.get("launch_pdl")}

    assert overlapping(RTX_4090) == set()
    assert overlapping(H100) >= {"add_rms_norm", "dense_gemv", "route", "gate_up_gemv", "down_gemv"}


def test_a_cap_changes_only_the_tiles_that_exceed_it():
    free, capped = plan(WIDE, H100).launches, plan(WIDE, replace(H100, shared_memory=101376)).launches
    changed = {key for key in free if free[key] != capped[key]}
    assert changed == {key for key, launch in free.items() if launch.shared_memory > 101376} != set()
    assert max(launch.shared_memory for launch in capped.values()) <= 101376


def test_a_kernel_with_no_tile_that_fits_is_named():
    made = plan(AWKWARD, replace(H100, shared_memory=512), max_num_batched_tokens=5)
    assert not made.fits
    assert any("expert_gemm" in p.message and "limit is 512" in p.message for p in made.problems)


def test_peak_follows_frees_and_ignores_views():
    with PeakMemory() as memory:
        first = torch.empty(1024, device="meta")
        view = first[:10].zero_()
        del first
        second = torch.empty(2048, device="meta")
        del view, second
        torch.empty(2560, device="meta")
    assert memory.peak == 4 * (1024 + 2048)
