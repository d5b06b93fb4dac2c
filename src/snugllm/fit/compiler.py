"""This module compiles a launch for a GPU's architecture, with no GPU or driver.

Formulas for shared memory are wrong in both directions, so the figure comes from the compiler. It depends on
what Triton knows of the arguments (alignment, integers equal to 1), so they go through Triton's own binder.
The binary lands in Triton's cache under the key that the real launch will look up.
"""

import re
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import triton
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from snugllm.spec.machine import Gpu

TRITON_VERSION: str = triton.__version__

_MAX_THREADS = 1024
_TENSOR_MEMORY_COLUMNS = 512


@dataclass(frozen=True)
class Footprint:
    """A footprint is what one compiled launch needs of a GPU."""

    shared_memory: int  # bytes a block
    spills: int  # bytes a thread that did not fit in registers, which is slow but runs
    refusal: str | None  # why the GPU cannot run the launch

    @property
    def fits(self) -> bool:
        return self.refusal is None


class _ThreadSafeAstSource(ASTSource):  # type: ignore[misc]
    """This lets one thread parse at a time, since Python 3.11's `ast.parse` fails if another enters it meanwhile."""

    _parsing = threading.RLock()

    def hash(self) -> Any:
        with self._parsing:
            return super().hash()

    def make_ir(self, *args: Any, **kwargs: Any) -> Any:
        with self._parsing:
            return super().make_ir(*args, **kwargs)


def measure(kernel: JITFunction, args: Sequence[Any], kwargs: Mapping[str, Any], gpu: Gpu) -> Footprint:
    """Return what `kernel[grid](*args, **kwargs)` would need on `gpu`. Tensors may be on the meta device."""
    target = _target(gpu.arch)
    source, options = _specialise(kernel, args, kwargs, target)
    try:
        binary = triton.compile(source, target=target, options=vars(options))
    except (triton.TritonError, RuntimeError) as error:
        reason = str(error).strip().rpartition("\n")[2]
        return Footprint(shared_memory=0, spills=0, refusal=f"does not compile for {gpu.arch}: {reason}")
    return Footprint(
        shared_memory=binary.metadata.shared,
        spills=_spills(binary.asm),
        refusal=_refusal(binary.metadata, gpu, target),
    )


def _refusal(metadata: Any, gpu: Gpu, target: GPUTarget) -> str | None:
    """Return the first of the GPU's limits that a binary exceeds, in words, or None if it fits."""
    if metadata.shared > gpu.shared_memory:
        return f"needs {metadata.shared:,} bytes of shared memory, and the limit is {gpu.shared_memory:,}"
    columns = getattr(metadata, "tmem_size", None) or 0
    if columns > _TENSOR_MEMORY_COLUMNS:
        return f"needs {columns:,} columns of tensor memory, and the limit is {_TENSOR_MEMORY_COLUMNS:,}"
    threads = metadata.num_warps * target.warp_size
    if threads > _MAX_THREADS:
        return f"needs {threads:,} threads, and the limit is {_MAX_THREADS:,}"
    return None


def _spills(stages: Mapping[str, Any]) -> int:
    """Return the size of a thread's stack, which Triton's kernels use for nothing but spilt registers."""
    if "cubin" in stages:
        sizes = re.findall(r"STACK:(\d+)", _resource_usage(stages["cubin"]))
    else:
        sizes = re.findall(r"\.amdhsa_private_segment_fixed_size (\d+)", stages["amdgcn"])
    return max(int(size) for size in sizes)


def _resource_usage(cubin: bytes) -> str:
    """Return cuobjdump's report on a binary for NVIDIA."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)


def _target(arch: str) -> GPUTarget:
    if arch.startswith("sm_"):
        return GPUTarget(backend="cuda", arch=int(arch.removeprefix("sm_")), warp_size=32)
    warp_size = 64 if arch.startswith("gfx9") else 32
    return GPUTarget(backend="hip", arch=arch, warp_size=warp_size)


def _specialise(
    kernel: JITFunction, args: Sequence[Any], kwargs: Mapping[str, Any], target: GPUTarget
) -> tuple[ASTSource, Any]:
    """Take the steps that `JITFunction.run` takes before it compiles, and return the source and the options."""
    backend = make_backend(target)
    keywords = {**kwargs, "debug": kwargs.get("debug", kernel.debug) or knobs.runtime.debug}
    for option in ("instrumentation_mode", "fpsan_homomorphic_casts"):  # each in some versions of Triton
        if hasattr(knobs.compilation, option):
            keywords[option] = getattr(knobs.compilation, option)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    bound_args, specialisation, bound_options = bind(*args, **keywords)
    options, signature, constants, attributes = kernel._pack_args(
        backend, keywords, bound_args, specialisation, bound_options
    )
    return _ThreadSafeAstSource(kernel, signature, constants, attributes), options
