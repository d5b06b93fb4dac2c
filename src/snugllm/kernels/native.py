"""This loads the library that csrc/ builds, holds its settings, and calls its operations."""

import ctypes
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor

from snugllm import kernels
from snugllm.kernels.codecs.matrix import Layout, Matrix
from snugllm.kernels.native_arguments import CODEC_IDS, STRUCTURES, pack
from snugllm.spec.errors import BadInputError, OffPlanError
from snugllm.spec.sizes import round_up
from snugllm.system.quotas import usable_cores

WIDEST_HEAD = 1024
WIDEST_STATE = 256  # of the delta rule, on either side
MOST_TAPS = 16  # of its convolution

_FLOAT_KINDS = {"plain", "fp8", "mxfp8"}
_CACHE_LINE = 64
_WAVE_ROWS = 576  # `kWaveRows` in matmul.h is the same.

Defer: TypeAlias = Callable[[Callable[[], None], Mapping[str, Any]], None]
"""It is given a call that may be made any number of times, and the arguments that must last for so long."""

_defer: ContextVar[Defer | None] = ContextVar("defer", default=None)


@cache
def _file() -> Path | None:
    """Find the library. SNUG_LIBRARY names another build, such as a sanitiser's."""
    named = os.environ.get("SNUG_LIBRARY")
    if named:
        return Path(named).absolute()
    for folder in sorted(kernels.__path__):  # An editable install has two folders for the package.
        file = Path(folder, "lib", "libsnug.so")
        if file.exists():
            return file
    return None


def available() -> bool:
    """Tell whether Snug was installed with a C++ compiler. If not, torch does the CPU's work, more slowly."""
    return _file() is not None


@cache
def library() -> ctypes.CDLL:
    assert available(), "Snug was installed without its native kernels"
    loaded = ctypes.CDLL(str(_file()))
    _require_same_structures(loaded)
    loaded.snug_path_name.restype = ctypes.c_char_p
    loaded.snug_place.argtypes = (ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
    loaded.snug_worker_open.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
    loaded.snug_worker_open.restype = ctypes.c_void_p
    loaded.snug_worker_expect.argtypes = (ctypes.c_void_p, ctypes.c_int64)
    loaded.snug_worker_close.argtypes = (ctypes.c_void_p,)
    return loaded


def _require_same_structures(loaded: ctypes.CDLL) -> None:
    """Refuse a library that was built from other sources, since it would misread its arguments."""
    for operation, structure in STRUCTURES.items():
        size_of = getattr(loaded, f"snug_{operation}_size", None)
        theirs = size_of() if size_of else 0
        ours = ctypes.sizeof(structure)
        if theirs != ours:
            raise BadInputError(
                f"{_file()} was built from another version of Snug: it declares {theirs} bytes of arguments for "
                f"{operation}, and this version passes {ours}. Install Snug again, which rebuilds it."
            )


def paths() -> list[str]:
    """List the instruction sets that this processor runs the kernels in. The first is the fastest, and the default."""
    names: list[str] = []
    while available():
        name = library().snug_path_name(len(names))
        if name is None:
            break
        names.append(name.decode())
    return names


def use_path(name: str) -> None:
    """Run the kernels in this instruction set from here on."""
    usable = paths()
    if name not in usable:
        raise BadInputError(f"This machine has no {name} path. It has: {', '.join(usable) or 'none'}.")
    library().snug_use_path(usable.index(name))


def set_threads(count: int | None = None) -> None:
    """Size the process's pool. The thread that calls an operation counts as one."""
    if count is not None and count < 1:
        raise BadInputError(f"The CPU's kernels need at least 1 thread, not {count}.")
    if available():
        library().snug_set_threads(count or usable_cores())


def threads() -> int:
    """Return the pool's size. If nobody has set it, it gets the default now."""
    if not library().snug_threads():
        set_threads()
    return int(library().snug_threads())


def place(matrix: Matrix, parts: int = 1) -> None:
    """Before a matrix or a stack is filled or pinned, put each row in the memory of the cores that will read it.

    Joined gate and up projections are two `parts`. On a machine with one memory node, this asks for huge pages.
    """
    values = matrix.values
    if available() and values.device.type == "cpu" and values.numel():
        pieces = parts * values.shape[:-2].numel()
        library().snug_place(values.data_ptr(), pieces, values.nbytes // pieces)


def can_decode(matrix: Matrix) -> bool:
    """Tell whether the library has a decoder for this matrix's codec."""
    return matrix.layout.kind in CODEC_IDS


def has_float_weights(matrix: Matrix) -> bool:
    """Tell whether the library decodes this matrix straight to floats."""
    return matrix.layout.kind in _FLOAT_KINDS


def quantises_activations(layout: Layout, dtype: torch.dtype) -> bool:
    """Tell whether the library rounds such a matrix's inputs to int8, in a model of this type."""
    return layout.kind in CODEC_IDS and layout.kind not in _FLOAT_KINDS and dtype != torch.float32


def linear_scratch(tokens: int, layout: Layout) -> int:
    """Return the bytes of one wave's inputs."""
    return 4 * _wave_rows(tokens) * _padded(layout.columns) + _CACHE_LINE


def experts_scratch(*, tokens: int, top_k: int, gate_up: Layout, down: Layout) -> int:
    """Return the bytes of a list of the pairs, of each token's sum, and of one wave's inputs and activations."""
    hidden = _padded(gate_up.columns)
    width = _padded(down.columns)
    pairs = tokens * top_k
    floats = tokens * hidden + _wave_rows(pairs) * (max(hidden, width) + width)
    return 12 * pairs + 4 * floats + 4 * _CACHE_LINE


def _wave_rows(uses: int) -> int:
    return min(_WAVE_ROWS, 4 * uses)


def _padded(columns: int) -> int:
    return round_up(columns, 32)


def scratch(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8)


@cache
def _function(operation: str) -> "ctypes._NamedFuncPointer":
    threads()
    return library()[f"snug_{operation}"]


def call(operation: str, /, **arguments: Any) -> None:
    """Run an operation, without the GIL. The arguments are the fields of its structure in native_arguments.py."""
    packed = pack(operation, arguments)
    defer = _defer.get()
    if defer:
        defer(partial(_call_packed, operation, packed), arguments)
    else:
        _call_packed(operation, packed)


@contextmanager
def deferring(defer: Defer) -> Iterator[None]:
    """Within the block, this thread's calls go to `defer` and are not made."""
    token = _defer.set(defer)
    try:
        yield
    finally:
        _defer.reset(token)


def _call_packed(operation: str, packed: bytes) -> None:
    if not _function(operation)(packed):
        raise OffPlanError(f"The native {operation} needs more scratch than it declared")
