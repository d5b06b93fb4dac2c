"""The library that csrc/ builds: loading it, its settings, and calling its operations."""

import ctypes
import os
import struct
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import TypeAlias

import torch
from torch import Tensor

from snugllm import kernels
from snugllm.kernels.codecs.matrix import Layout, Matrix
from snugllm.spec.activation import Activation
from snugllm.spec.errors import BadInputError, OffPlanError
from snugllm.spec.sizes import round_up
from snugllm.system.quotas import usable_cores

Argument: TypeAlias = Tensor | Matrix | Activation | int | float | None

WIDEST_HEAD = 1024

# In the order of `Type` in arguments.h.
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.uint8, torch.int32)
_TYPES = {dtype: code for code, dtype in enumerate(_DTYPES)}
_ACTIVATIONS = {"silu": 0, "gelu_tanh": 1}
_CACHE_LINE = 64


@cache
def _file() -> Path | None:
    """An editable install has two folders for the package. SNUG_LIBRARY names another build, such as a sanitiser's."""
    if named := os.environ.get("SNUG_LIBRARY"):
        return Path(named).absolute()
    files = (Path(folder, "lib", "libsnug.so") for folder in sorted(kernels.__path__))
    return next((file for file in files if file.exists()), None)


def available() -> bool:
    """False if Snug was installed without a C++ compiler. Then torch does the CPU's work, more slowly."""
    return _file() is not None


@cache
def library() -> ctypes.CDLL:
    assert available(), "Snug was installed without its native kernels"
    loaded = ctypes.CDLL(str(_file()))
    loaded.snug_path_name.restype = ctypes.c_char_p
    loaded.snug_place.argtypes = (ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
    loaded.snug_worker_open.argtypes = (ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64)
    loaded.snug_worker_open.restype = ctypes.c_void_p
    loaded.snug_worker_expect.argtypes = (ctypes.c_void_p, ctypes.c_int64)
    loaded.snug_worker_close.argtypes = (ctypes.c_void_p,)
    return loaded


def paths() -> list[str]:
    """The instruction sets that this processor runs the kernels in. The first is the fastest, and the default."""
    names: list[str] = []
    while available() and (name := library().snug_path_name(len(names))):
        names.append(name.decode())
    return names


def use_path(name: str) -> None:
    if name not in (usable := paths()):
        raise BadInputError(f"This machine has no {name} path. It has: {', '.join(usable) or 'none'}.")
    library().snug_use_path(usable.index(name))


def set_threads(count: int | None = None) -> None:
    """Size the process's pool. The thread that calls an operation counts as one."""
    if count is not None and count < 1:
        raise BadInputError(f"The CPU's kernels need at least 1 thread, not {count}.")
    if available():
        library().snug_set_threads(count or usable_cores())


def threads() -> int:
    """The pool's size. If nobody has set it, it gets the default now."""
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


def linear_scratch(tokens: int, layout: Layout) -> int:
    return 4 * _wave_rows(tokens) * _padded(layout.columns) + _CACHE_LINE


def experts_scratch(tokens: int, top_k: int, gate_up: Layout, down: Layout) -> int:
    """A list of the pairs, each token's sum, and one wave's inputs and activations."""
    hidden, width, pairs = _padded(gate_up.columns), _padded(down.columns), tokens * top_k
    return 12 * pairs + 4 * (tokens * hidden + _wave_rows(pairs) * (max(hidden, width) + width)) + 4 * _CACHE_LINE


def _wave_rows(uses: int) -> int:
    return min(576, 4 * uses)


def _padded(columns: int) -> int:
    return round_up(columns, 32)


def scratch(size: int) -> tuple[Tensor, int]:
    return torch.empty(size, dtype=torch.uint8), size


def pack(arguments: Iterable[Argument]) -> bytes:
    """One of the structures in arguments.h, from its fields."""
    words: list[int] = []
    for argument in arguments:
        if isinstance(argument, int):
            words.append(argument)
        elif isinstance(argument, float):
            words += struct.unpack("q", struct.pack("d", argument))
        elif isinstance(argument, Activation):
            words.append(_ACTIVATIONS[argument.function])
        elif isinstance(argument, Matrix):
            layout = argument.layout
            words += _array(argument.values) + _array(argument.scales) + _array(argument.zeros)
            words += (layout.rows, layout.columns, layout.scale_rows, layout.group)
        else:
            words += _array(argument)
    return struct.pack(f"{len(words)}q", *words)


def _array(tensor: Tensor | None) -> tuple[int, int]:
    if tensor is None:
        return 0, 0
    assert tensor.is_cpu
    assert tensor.is_contiguous()
    return tensor.data_ptr(), _TYPES[tensor.dtype]


@cache
def _operation(name: str) -> "ctypes._NamedFuncPointer":
    threads()
    return library()[f"snug_{name}"]


def call(name: str, *arguments: Argument) -> None:
    """Run an operation, without the GIL."""
    if not _operation(name)(pack(arguments)):
        raise OffPlanError(f"The native {name} needs more scratch than it declared")
