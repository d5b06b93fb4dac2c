"""This module reads the description of a GPU. That decides a plan's verdict, so what is not understood is refused."""

import difflib
import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from snugllm.spec.errors import as_bad_input
from snugllm.spec.machine import Gpu
from snugllm.spec.sizes import KIB, MIB

_LARGEST_FILE = MIB

# Each figure has a least and a most value, and a unit. A figure that was written in another unit falls outside them.
_RANGES = {
    "shared_memory": (KIB, 16 * MIB, "bytes, as in 101376"),
    "memory_mib": (512, 4 * MIB, "MiB, as in 24080 for a card of 24 GB"),
    "multiprocessors": (1, 1024, "multiprocessors or compute units, and not cores, as in 128"),
    "bandwidth_gb_s": (10, 100_000, "GB/s, as in 1008"),
    "tflops": (1, 100_000, "dense 16-bit TFLOP/s, as in 165"),
}

_ARCH_ADVICE = "Write it like sm_89, which is compute capability 8.9, or like gfx942"
_NVIDIA_ARCH = re.compile(
    r"(?:sm|cc|cuda|compute|compute[ _-]?cap(?:ability)?)?[ _-]*"
    r"[(\[]?(?P<major>[3-9]|1[0-9])(?:[._]|, ?)?(?P<minor>[0-9])[)\]]?"
    r"[af]?(?:\+ptx)?"
)
_EXISTING_ARCH = re.compile(
    r"sm_([2-7]\d|8[06789]|90|10[0137]|110|12[01])|gfx(90[0-9ac]|94[012]|950|10[13]\d|11[057]\d|12[05]\d)"
)
_AMD_ARCH = re.compile(r"(?:amdgcn-amd-amdhsa--)?gfx[ _-]?(?P<target>(?:[6-9]|1[0-9])[0-9][0-9a-f])(?::\w+[+-])*")
# These name NVIDIA's and AMD's cards, chips and generations, but not one architecture that Triton compiles for.
_VENDOR_WORDS = re.compile(
    r"(?<![a-z0-9])(?:sm|gfx|cc|cuda|compute|nvidia|geforce|quadro|tesla|jetson|dgx|rtx|gtx"
    r"|pascal|volta|turing|ampere|ada|lovelace|hopper|blackwell|rubin|g[abh]|ad|tu"
    r"|amd|radeon|instinct|rocm|hip|[cr]dna|gcn|navi|vega|mi|rx)(?![a-z])"
    r"|^[abhltv][0-9]{1,3}[a-z]?(?![a-z0-9])"
)
# A misspelt prefix before an architecture's number, as in ms_86 or gxf942.
_MISSPELT_ARCH = re.compile(r"[a-z]{1,4}[\W_]*(?:(?:[789]|1[0-2])\.?[0-9][af]?|9[0-5][0-9a]|1[0-2][0-9]{2})")


class _GpuEntry(msgspec.Struct):
    """These are the keys that a description may have."""

    arch: str | int | float | list[int]  # A compute capability may come as 8.6, 86 or [8, 6].
    shared_memory: int
    memory_mib: int
    multiprocessors: int
    bandwidth_gb_s: float | None = None
    tflops: float | None = None
    unified: bool = False
    fp8: str | msgspec.UnsetType | None = msgspec.UNSET  # It follows from the architecture, and is only checked.
    note: Any = None


def read_gpu_file(path: Path) -> Gpu:
    """Return the GPU that a JSON or TOML file describes, named after the file."""
    with as_bad_input(f"{path} does not describe a GPU", OSError, ValueError, RecursionError, msgspec.MsgspecError):
        if path.stat().st_size > _LARGEST_FILE:
            raise ValueError("it is larger than 1 MiB")
        if path.suffix.lower() == ".toml":
            with as_bad_input(f"{path} is not valid TOML", tomllib.TOMLDecodeError, UnicodeDecodeError):
                fields = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        else:
            with as_bad_input(f"{path} is not valid JSON", json.JSONDecodeError, UnicodeDecodeError):
                fields = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
        return describe_gpu(path.stem, fields)


def describe_gpu(name: str, fields: Any) -> Gpu:
    """Return the GPU that the keys and values of a file describe. A fault in them raises `ValueError`."""
    if isinstance(fields, Mapping):
        _check_keys(fields)
    entry = msgspec.convert(fields, _GpuEntry, strict=False)
    for key, (least, most, unit) in _RANGES.items():
        value = getattr(entry, key)
        if value is not None and not least <= value <= most:
            raise ValueError(f"{key} is {value}, which is not from {least:,} to {most:,}. It counts {unit}.")
    gpu = Gpu(
        name=name,
        arch=_read_arch(str(entry.arch).strip()),
        shared_memory=entry.shared_memory,
        multiprocessors=entry.multiprocessors,
        memory=entry.memory_mib * MIB,
        free_memory=entry.memory_mib * MIB,
        bandwidth=None if entry.bandwidth_gb_s is None else int(entry.bandwidth_gb_s * 1e9),
        unified=entry.unified,
        arithmetic=None if entry.tflops is None else int(entry.tflops * 1e12),
    )
    if entry.fp8 not in (msgspec.UNSET, gpu.fp8):
        raise ValueError(f"fp8 is {json.dumps(entry.fp8)}, but {gpu.arch} has {gpu.fp8 or 'none'}. Leave fp8 out.")
    return gpu


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields and fields[key] != value:
            raise ValueError(f"it gives {key!r} twice. Keep one.")
        fields[key] = value
    return fields


def _check_keys(fields: Mapping[str, Any]) -> None:
    known = _GpuEntry.__struct_fields__
    for key in fields:
        if key in known:
            continue
        guesses = [each for each in known if key.lower().startswith(each)]
        if not guesses:
            guesses = difflib.get_close_matches(key.lower(), known, n=1, cutoff=0.5)
        hint = "".join(f" Did you mean {guess!r}?" for guess in guesses)
        raise ValueError(f"{key!r} is not a key that Snug knows.{hint} The keys are {', '.join(known)}.")


def _read_arch(written: str) -> str:
    """Return Triton's name for an NVIDIA or AMD architecture. Another maker's stays as it is written."""
    lower = written.lower()
    nvidia = _NVIDIA_ARCH.fullmatch(lower)
    if nvidia:
        return _existing(arch=f"sm_{nvidia['major']}{nvidia['minor']}", written=written)
    amd = _AMD_ARCH.fullmatch(lower)
    if amd:
        return _existing(arch=f"gfx{amd['target']}", written=written)
    if not re.search("[a-z]", lower) or _VENDOR_WORDS.search(lower) or _MISSPELT_ARCH.fullmatch(lower):
        raise ValueError(f"its arch {written!r} names no architecture. {_ARCH_ADVICE}.")
    return written


def _existing(arch: str, written: str) -> str:
    """Refuse a number that is no architecture, such as a version of CUDA. Triton's compiler would abort on it."""
    if not _EXISTING_ARCH.fullmatch(arch):
        raise ValueError(f"its arch {written!r} names no architecture that Snug knows. {_ARCH_ADVICE}.")
    return arch
