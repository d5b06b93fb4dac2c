"""Choosing who computes attention, and finding a library that does not work here before any weight is read."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import get_args

import torch

from snugllm.model.libraries import flashinfer
from snugllm.model.libraries.chosen import KERNELS, LibraryKernels
from snugllm.model.libraries.kernel import Kernel, Setting
from snugllm.model.memory.arena import Arena
from snugllm.planner.plan import Plan, PlannedBackend
from snugllm.planner.ranks import place_ranks
from snugllm.spec.errors import BadInputError
from snugllm.spec.libraries import Libraries, Phase
from snugllm.spec.machine import Machine
from snugllm.spec.model import AttentionSpec, LatentSpec, ModelSpec
from snugllm.spec.options import Options
from snugllm.spec.placement import Placement, Shard
from snugllm.system.console import notice, traceback_if_asked

_HOPPER_SHARED_MEMORY = 227 * 1024  # Its fast kernels take all of it.


def typed(model: ModelSpec, options: Options) -> ModelSpec:
    dtype = model.dtype if options.dtype == "auto" else options.dtype
    return replace(model, dtype=dtype, cache_dtype=dtype if options.kv_cache_dtype == "auto" else "float8_e4m3fn")


def with_backends(model: ModelSpec, machine: Machine, options: Options) -> ModelSpec:
    """The model, in the options' types and with the libraries that it will use."""
    model, gpu = typed(model, options), machine.gpu
    chosen = {phase: choice.name for phase, choice in choose_attention(model, machine, options).items()}
    decode, prefill = (None if chosen.get(phase) == "triton" else chosen.get(phase) for phase in get_args(Phase))
    if not gpu or not (decode or prefill):
        return replace(model, libraries=Libraries())
    short_steps = options.attention_backend == "flashinfer"
    return replace(model, libraries=Libraries(decode, prefill, short_steps, _is_hopper(machine), gpu.multiprocessors))


def choose_attention(model: ModelSpec, machine: Machine, options: Options) -> dict[str, PlannedBackend]:
    """By phase. A library that was named takes every phase that it has a kernel for, or is refused."""
    named = options.attention_backend
    if machine.gpu is None:
        if named not in ("auto", "triton"):
            raise BadInputError(f"--attention-backend {named} needs a GPU, and the model would run on the CPU.")
        return {}
    spec = _first_rank(model, place_ranks(model, machine, options))
    chosen = {}
    for phase in get_args(Phase):
        reasons = {kind.library: _why_not(kind, model, spec, machine, named) for kind in KERNELS[type(spec), phase]}
        if reason := reasons.get(named):
            raise BadInputError(f"--attention-backend {named} cannot take this model's {phase}: {reason}. Use auto.")
        name = next((library for library, reason in reasons.items() if not reason), "triton")
        reasons["triton"] = None if named == "auto" else f"--attention-backend is {named}"
        others = tuple((other, reason or "it is slower") for other, reason in reasons.items() if other != name)
        chosen[phase] = PlannedBackend(name, others)
    return chosen


def _why_not(
    kind: type[Kernel], model: ModelSpec, spec: AttentionSpec | LatentSpec, machine: Machine, named: str
) -> str | None:
    assert machine.gpu
    if named not in ("auto", kind.library):
        return f"--attention-backend is {named}"
    if not machine.gpu.arch.startswith("sm_"):
        return "it needs an NVIDIA GPU"
    if model.dtype == "float32":
        return "it takes no float32"
    if len({layer.attention for layer in model.layers}) > 1:
        return "its plan serves all layers, and these differ"
    if reason := kind.refusal(model, spec, machine.gpu):
        return reason
    if named == "auto" and not _is_hopper(machine):
        return "it is known to be faster only on sm_90, with all of its shared memory"
    if named == "auto" and (reason := kind.drawback(spec)):
        return reason
    return dict(machine.faults).get(kind.library) or (flashinfer.absence() if kind.library == "flashinfer" else None)


def _is_hopper(machine: Machine) -> bool:
    return bool(machine.gpu and machine.gpu.arch == "sm_90" and machine.gpu.shared_memory >= _HOPPER_SHARED_MEMORY)


def _first_rank(model: ModelSpec, placement: Placement) -> AttentionSpec | LatentSpec:
    return Shard(placement).attention(model.layers[0].attention)


def build_faults(plan: Plan, device: torch.device) -> Mapping[str, str]:
    """Build the plan's libraries on the GPU at hand, and say why any failed. They keep what they compiled."""
    faults = dict(_failures(plan, device))
    torch.cuda.empty_cache()
    return faults


def _failures(plan: Plan, device: torch.device) -> Iterator[tuple[str, str]]:
    if plan.model.libraries == Libraries():
        return
    pages = torch.zeros(1, dtype=torch.int32, device=device)
    setting = Setting(Arena(device), plan.model, _first_rank(plan.model, plan.placement), plan.limits, pages)
    kernels = LibraryKernels.of(setting).kernels
    if any(kernel.library == "flashinfer" for kernel in kernels):
        notice("Loading FlashInfer. The first time, it compiles for a few minutes.")
    for kernel in kernels:
        try:
            kernel.build()
            torch.cuda.synchronize()
        except Exception as error:
            traceback_if_asked()
            lines = str(error).strip().splitlines() or [""]
            cause = next((line for line in lines if "error" in line.lower() or "not found" in line), lines[0])
            yield kernel.library, f"it failed to build ({type(error).__name__}: {cause.strip()[-200:]})"
