"""GPUs that are not at hand: those in `gpus.toml`, and any that a user describes in a file."""

import difflib
import re
import tomllib
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import msgspec

from snugllm.spec.errors import BadInputError, as_bad_input
from snugllm.spec.machine import Gpu
from snugllm.spec.sizes import MIB

_Count = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
_BRANDS = re.compile("^(nvidia|amd|huawei)?(geforce|instinct|tesla)?")
_LARGEST_FILE = MIB


class _Entry(msgspec.Struct):
    arch: str
    shared_memory: _Count
    memory_mib: _Count
    multiprocessors: _Count
    bandwidth_gb_s: Annotated[float, msgspec.Meta(gt=0, lt=2**31)] | None = None
    unified: bool = False

    def gpu(self, name: str) -> Gpu:
        memory, bandwidth = self.memory_mib * MIB, int(self.bandwidth_gb_s * 1e9) if self.bandwidth_gb_s else None
        return Gpu(name, self.arch, self.shared_memory, self.multiprocessors, memory, memory, bandwidth, self.unified)


@cache
def known_gpus() -> dict[str, Gpu]:
    entries = tomllib.loads(files("snugllm.spec").joinpath("gpus.toml").read_text(encoding="utf-8"))
    return {name: msgspec.convert(entry, _Entry).gpu(name) for name, entry in entries.items()}


def find_gpu(name: str) -> Gpu:
    """A known GPU, in any letter case or spacing, or the one that a JSON or TOML file describes."""
    known = {_plain(each): gpu for each, gpu in known_gpus().items()}
    wanted, path = _plain(name), Path(name).expanduser()
    if path.suffix.lower() in (".json", ".toml"):
        return _read(path)
    if gpu := known.get(wanted) or known.get(f"rtx{wanted}"):
        return gpu
    nearest = [each for each in known if wanted and wanted in each] or difflib.get_close_matches(wanted, known, 3, 0.5)
    guess = f" Did you mean {' or '.join(known[each].name for each in nearest[:3])}?" if nearest else ""
    raise BadInputError(
        f"Snug knows no GPU {name!r}.{guess} `snug gpus` lists the known ones, and a JSON file can describe another."
    )


def _plain(name: str) -> str:
    return _BRANDS.sub("", re.sub("[^a-z0-9]", "", name.lower()))


def _read(path: Path) -> Gpu:
    with as_bad_input(f"{path} does not describe a GPU", OSError, ValueError, RecursionError, msgspec.MsgspecError):
        if path.stat().st_size > _LARGEST_FILE:
            raise ValueError("it is too large")
        text = path.read_text(encoding="utf-8-sig")
        fields = tomllib.loads(text) if path.suffix.lower() == ".toml" else msgspec.json.decode(text)
        entry = msgspec.convert(fields, _Entry)
        if entry.arch.lower().startswith(("sm", "gfx")) and not entry.gpu("").has_triton:
            raise ValueError(f"write its arch like sm_89 or gfx942, not {entry.arch}")
        return entry.gpu(path.stem)
