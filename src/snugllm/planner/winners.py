"""The tiles that `snug tune` found fastest, in the user's cache."""

import fcntl
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

import msgspec

from snugllm import fit
from snugllm.kernels.launch import Tile
from snugllm.spec.errors import as_bad_input
from snugllm.spec.machine import Gpu
from snugllm.system.console import warn

_Stored: TypeAlias = dict[str, dict[str, dict[str, dict[str, bool | int]]]]
"""Tiles by architecture, Triton's version and `Launch.key`."""


def winners_file() -> Path:
    """The format's version is in the name, so that releases which share a cache never overwrite each other's."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.path.expanduser(os.environ.get("SNUG_CACHE_DIR") or caches / "snug"), "tiles-v1.json")  # noqa: PTH111 (pathlib's fails without a home)


def load_winners(gpu: Gpu) -> Mapping[str, Tile]:
    """By `Launch.key`."""
    try:
        return _read().get(gpu.arch, {}).get(fit.TRITON_VERSION, {})
    except (OSError, ValueError) as error:
        warn(f"The tuned tiles in {winners_file()} are ignored: {error}. Delete the file, or set SNUG_CACHE_DIR.")
        return {}


def store_winners(gpu: Gpu, winners: Mapping[str, Tile | None]) -> None:
    """None forgets a launch's. All other entries stay, and a damaged file is moved aside."""
    file = Path(os.path.realpath(winners_file()))  # Nodes may link to one copy.
    with as_bad_input(f"Tuned tiles cannot be stored in {file}; set SNUG_CACHE_DIR", OSError), _locked(file.parent):
        try:
            stored = _read()
        except ValueError:
            warn(f"{file} was damaged, and is now {file.replace(file.with_suffix('.damaged')).name}.")
            stored = {}
        versions = stored.setdefault(gpu.arch, {})
        merged = {**versions.get(fit.TRITON_VERSION, {}), **winners}
        versions[fit.TRITON_VERSION] = {key: dict(tile) for key, tile in merged.items() if tile}
        draft = file.with_suffix(".new")
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(stored)))
        draft.replace(file)


def _read() -> _Stored:
    try:
        return msgspec.json.decode(winners_file().read_bytes(), type=_Stored)
    except (FileNotFoundError, NotADirectoryError):
        return {}


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Several GPUs may be tuned at once."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "tiles.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
