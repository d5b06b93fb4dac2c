"""Compiles a launch for a GPU's architecture, with no GPU or driver.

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
    shared_memory: int
    spills: int  # bytes a thread that did not fit in registers, which is slow but runs
    refusal: str | None  # why the GPU cannot run the launch

    @property
    def fits(self) -> bool:
        return self.refusal is None


class _Source(ASTSource):  # type: ignore[misc]
    """One thread parses at a time: Python 3.11's `ast.parse` fails if another enters it meanwhile."""

    _parsing = threading.RLock()

    def hash(self) -> Any:
        with self._parsing:
            return super().hash()

    def make_ir(self, *args: Any, **kwargs: Any) -> Any:
        with self._parsing:
            return super().make_ir(*args, **kwargs)


def measure(kernel: JITFunction, args: Sequence[Any], kwargs: Mapping[str, Any], gpu: Gpu) -> Footprint:
    """What `kernel[grid](*args, **kwargs)` would need on `gpu`. Tensors may be on the meta device."""
    target = _target(gpu.arch)
    source, options = _specialise(kernel, args, kwargs, target)
    try:
        binary = triton.compile(source, target=target, options=vars(options))
    except (triton.TritonError, RuntimeError) as error:
        reason = str(error).strip().rpartition("\n")[2]
        return Footprint(0, 0, f"does not compile for {gpu.arch}: {reason}")
    metadata = binary.metadata
    needs = (
        (metadata.shared, gpu.shared_memory, "bytes of shared memory"),
        (getattr(metadata, "tmem_size", None) or 0, _TENSOR_MEMORY_COLUMNS, "columns of tensor memory"),
        (metadata.num_warps * target.warp_size, _MAX_THREADS, "threads"),
    )
    excesses = (f"needs {need:,} {unit}, and the limit is {most:,}" for need, most, unit in needs if need > most)
    return Footprint(metadata.shared, _spills(binary.asm), next(excesses, None))


def _spills(stages: Mapping[str, Any]) -> int:
    """The size of a thread's stack, which Triton's kernels use for nothing else."""
    if "cubin" not in stages:
        return max(map(int, re.findall(r"\.amdhsa_private_segment_fixed_size (\d+)", stages["amdgcn"])))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(stages["cubin"])
        file.flush()
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return max(map(int, re.findall(r"STACK:(\d+)", usage)))


def _target(arch: str) -> GPUTarget:
    if arch.startswith("sm_"):
        return GPUTarget("cuda", int(arch.removeprefix("sm_")), 32)
    return GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)


def _specialise(
    kernel: JITFunction, args: Sequence[Any], kwargs: Mapping[str, Any], target: GPUTarget
) -> tuple[ASTSource, Any]:
    """The steps that `JITFunction.run` takes before it compiles."""
    backend = make_backend(target)
    keywords = {**kwargs, "debug": kwargs.get("debug", kernel.debug) or knobs.runtime.debug}
    for option in ("instrumentation_mode", "fpsan_homomorphic_casts"):  # each in some versions of Triton
        if hasattr(knobs.compilation, option):
            keywords[option] = getattr(knobs.compilation, option)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, signature, constants, attributes = kernel._pack_args(backend, keywords, *bind(*args, **keywords))
    return _Source(kernel, signature, constants, attributes), options
