"""A winner is the tile that `snug tune` found fastest for a launch. Winners are kept in the user's cache.

Several releases may share that cache. An entry whose launch has another key today is used under that key, and is left
as it is for the release that wrote it.
"""

import fcntl
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

import msgspec

from snugllm import fit
from snugllm.kernels.launch import Tile
from snugllm.planner.old_keys import current_keys
from snugllm.spec.errors import as_bad_input
from snugllm.spec.machine import Gpu

_logger = logging.getLogger(__name__)

_Entries: TypeAlias = dict[str, dict[str, bool | int]]
"""These are tiles by `Launch.key`."""

_Stored: TypeAlias = dict[str, dict[str, _Entries]]
"""The file has entries for each architecture and each version of Triton."""

_FORGOTTEN: dict[str, bool | int] = {"forgotten": True}
"""This entry hides one of an earlier release. It is not empty, since that release drops empty entries."""


def winners_file() -> Path:
    """Return the file. Its name has the format's version, so that releases never overwrite each other's."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    folder = os.environ.get("SNUG_CACHE_DIR") or caches / "snug"
    return Path(os.path.expanduser(folder), "tiles-v1.json")  # noqa: PTH111 (pathlib's fails without a home)


def load_winners(gpu: Gpu) -> Mapping[str, Tile]:
    """Return the winners for this GPU's architecture and this Triton, by `Launch.key`."""
    try:
        entries = _read().get(gpu.arch, {}).get(fit.TRITON_VERSION, {})
    except (OSError, ValueError) as error:
        _logger.warning(
            "The tuned tiles in %s are ignored: %s. Delete the file, or set SNUG_CACHE_DIR.", winners_file(), error
        )
        return {}
    merged = _inherited(entries) | entries
    return {key: tile for key, tile in merged.items() if tile != _FORGOTTEN}


def store_winners(gpu: Gpu, winners: Mapping[str, Tile | None]) -> None:
    """Store these winners, where None forgets a launch's. All other entries stay, and a damaged file is moved aside."""
    file = Path(os.path.realpath(winners_file()))  # Nodes may link to one copy.
    with as_bad_input(f"Tuned tiles cannot be stored in {file}; set SNUG_CACHE_DIR", OSError), _locked(file.parent):
        try:
            stored = _read()
        except ValueError:
            aside = file.replace(file.with_suffix(".damaged"))
            _logger.warning("%s was damaged, and is now %s.", file, aside.name)
            stored = {}
        entries = stored.setdefault(gpu.arch, {}).setdefault(fit.TRITON_VERSION, {})
        inherited = _inherited(entries)
        for key, tile in winners.items():
            if tile:
                entries[key] = dict(tile)
            elif key in inherited:
                entries[key] = _FORGOTTEN
            else:
                entries.pop(key, None)
        draft = file.with_suffix(".new")
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(stored)))
        draft.replace(file)


def _inherited(entries: _Entries) -> _Entries:
    """Return the entries whose launches have other keys today, by those keys."""
    return {key: tile for stored, tile in entries.items() for key in current_keys(stored)}


def _read() -> _Stored:
    try:
        return msgspec.json.decode(winners_file().read_text(encoding="utf-8-sig"), type=_Stored)
    except (FileNotFoundError, NotADirectoryError):
        return {}


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Lock the folder, since several GPUs may be tuned at once."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "tiles.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
