"""What Triton makes of our launches for GPUs that are not here."""

import re

import pytest
import torch
import triton

from snugllm.fit import compiler
from snugllm.kernels.activation import GatedActivation
from snugllm.kernels.backend import Target
from snugllm.kernels.experts.handoff import SIGNALS, Collect, Mailbox
from snugllm.planner.tracer import Tracer
from snugllm.spec.catalogue import find_gpu
from snugllm.spec.limits import Limits
from tests.support.checkpoints import REAL_WIDTH, spec_of
from tests.support.gpus import H100, MI300X, RTX_4090
from tests.support.operations import CASES
from tests.support.tracing import launches_within

# A load that sees the host's stores, and an update that would need atomics on the bus.
SYSTEM_LOAD = re.compile(r"ld\.global\.sys\.acquire|(global|flat|buffer)_load\w* .* sc0 sc1")
UPDATE = re.compile(r"\batom\.|\bred\.|_atomic_")


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def launches_of(operation, gpu):
    tracer = Tracer(Target(gpu), keep_launches=True)
    tracer(operation)
    return {launch.name: launch for launch in tracer.launcher.launches.values()}


def specialised(launch, gpu):
    """The source and options that Triton's own binder makes of the launch."""
    return compiler._specialise(
        launch.kernel, (), launch.keywords(next(iter(launch.tiles))), compiler._target(gpu.arch)
    )


def assembly(name, gpu):
    slots, weights = meta(4, 2, dtype=torch.int32), meta(4, 2, dtype=torch.float32)
    mailbox = Mailbox(meta(SIGNALS, dtype=torch.int32), meta(4, 2048), slots, weights, meta(4, 2048).float(), slots)
    source, options = specialised(launches_of(Collect(mailbox, 4, None, torch.device("meta")), gpu)[name], gpu)
    stages = triton.compile(source, target=compiler._target(gpu.arch), options=vars(options)).asm
    return stages["ptx" if gpu.arch.startswith("sm_") else "amdgcn"].splitlines()


def test_no_matmul_reads_registers_while_the_next_weights_are_decoded():
    launch = launches_of(CASES["experts-left-40"](torch.bfloat16), H100)["expert_gemm"]
    source, options = specialised(launch, H100)
    ptx = triton.compile(source, target=compiler._target(H100.arch), options=vars(options)).asm["ptx"]
    assert set(re.findall(r"wgmma\.wait_group\S* (\d+)", ptx)) == {"0"}


def is_in_a_loop(lines, start):
    """Whether control can come back to this line."""
    labels = {found[1]: place for place, line in enumerate(lines) if (found := re.match(r"(\S+):", line))}
    reached, pending = set(), [start + 1]
    while pending:
        place = pending.pop()
        if place in reached or place == len(lines):
            continue
        reached.add(place)
        if jump := re.search(r"\b(?:bra(?:\.uni)?|s_c?branch\w*)\s+([^\s;]+)", lines[place]):
            pending.append(labels[jump[1]])
        if not re.match(r"\s*(bra|ret|s_branch|s_endpgm)\b", lines[place]):
            pending.append(place + 1)
    return start in reached


@pytest.mark.parametrize("gpu", [RTX_4090, H100, MI300X, find_gpu("mi355x")], ids=lambda gpu: gpu.arch)
def test_the_wait_for_the_cpu_reads_its_flag_inside_a_loop(gpu):
    lines = assembly("await_flag", gpu)
    assert any(is_in_a_loop(lines, place) for place, line in enumerate(lines) if SYSTEM_LOAD.search(line))
    assert not any(map(UPDATE.search, lines))


def test_on_amd_the_cpus_result_is_not_read_from_a_cache():
    lines = assembly("collect_rows", MI300X)
    assert any(map(SYSTEM_LOAD.search, lines))
    assert not any(map(UPDATE.search, lines))


def test_on_amd_a_launch_has_one_binary_for_tensors_under_and_over_2_gib():
    small, large = (
        launches_of(GatedActivation(meta(tokens, 4096)), MI300X)["gated_activation"] for tokens in (1000, 2**20)
    )
    assert small.key == large.key
    assert specialised(small, MI300X)[0].hash() == specialised(large, MI300X)[0].hash()


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_on_amd_no_planned_binary_assumes_small_tensors(family):
    launches = launches_within(spec_of(REAL_WIDTH[family]), Limits(4096, 8, 1024, 4096), MI300X)
    attributes = "".join(str(specialised(launch, MI300X)[0].attrs) for launch in launches.values())
    assert "tt.divisibility" in attributes
    assert "tt.pointer_range" not in attributes
