"""The catalogue has the GPUs that are not at hand: those in `gpus.toml`, and any that a user describes in a file."""

import difflib
import re
import tomllib
from functools import cache
from importlib.resources import files
from pathlib import Path

from snugllm.spec.errors import BadInputError
from snugllm.spec.gpu_file import describe_gpu, read_gpu_file
from snugllm.spec.machine import Gpu

_BRANDS = re.compile("^(nvidia|amd|huawei)?(geforce|instinct|tesla)?")
_MOST_GUESSES = 3


@cache
def known_gpus() -> dict[str, Gpu]:
    entries = tomllib.loads(files("snugllm.spec").joinpath("gpus.toml").read_text(encoding="utf-8"))
    return {name: describe_gpu(name, entry) for name, entry in entries.items()}


def find_gpu(name: str) -> Gpu:
    """Return a known GPU, named in any letter case or spacing, or the one that a JSON or TOML file describes."""
    path = Path(name).expanduser()
    if path.suffix.lower() in (".json", ".toml"):
        return read_gpu_file(path)

    known = {_normalise(known_name): gpu for known_name, gpu in known_gpus().items()}
    wanted = _normalise(name)
    gpu = known.get(wanted) or known.get(f"rtx{wanted}")
    if gpu:
        return gpu

    nearest = [each for each in known if wanted and wanted in each]
    if not nearest:
        nearest = difflib.get_close_matches(wanted, known, n=_MOST_GUESSES, cutoff=0.5)
    guesses = " or ".join(known[each].name for each in nearest[:_MOST_GUESSES])
    hint = f" Did you mean {guesses}?" if guesses else ""
    raise BadInputError(
        f"Snug knows no GPU {name!r}.{hint} `snug gpus` lists the known ones, and a JSON file can describe another."
    )


def find_gpu_or_none(name: str) -> Gpu | None:
    """The name `none` stands for a machine without one."""
    return None if _normalise(name) == "none" else find_gpu(name)


def arithmetic_of(gpu: Gpu) -> float | None:
    """Return its FLOP/s. If they are not given, scale those of a known card of its architecture.

    Cards for desktops and for servers differ in a multiprocessor's arithmetic, and in its share of the bandwidth too.
    """
    if gpu.arithmetic:
        return gpu.arithmetic
    kin = [each for each in known_gpus().values() if each.arch == gpu.arch and each.arithmetic]
    if not kin:
        return None
    nearest = min(kin, key=lambda each: abs(_bandwidth_of_each(each) - _bandwidth_of_each(gpu)))
    return (nearest.arithmetic or 0) * gpu.multiprocessors / nearest.multiprocessors


def _bandwidth_of_each(gpu: Gpu) -> float:
    return (gpu.bandwidth or 0) / gpu.multiprocessors


def _normalise(name: str) -> str:
    """Keep only the letters and digits of a GPU's name, in lower case and without its brand."""
    compact = re.sub("[^a-z0-9]", "", name.lower())
    return _BRANDS.sub("", compact)
