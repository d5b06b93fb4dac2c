"""GPUs that are not at hand: those in `gpus.toml`, and any that a user describes in a file."""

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


@cache
def known_gpus() -> dict[str, Gpu]:
    entries = tomllib.loads(files("snugllm.spec").joinpath("gpus.toml").read_text(encoding="utf-8"))
    return {name: describe_gpu(name, entry) for name, entry in entries.items()}


def find_gpu(name: str) -> Gpu:
    """A known GPU, in any letter case or spacing, or the one that a JSON or TOML file describes."""
    known = {_plain(each): gpu for each, gpu in known_gpus().items()}
    wanted, path = _plain(name), Path(name).expanduser()
    if path.suffix.lower() in (".json", ".toml"):
        return read_gpu_file(path)
    if gpu := known.get(wanted) or known.get(f"rtx{wanted}"):
        return gpu
    nearest = [each for each in known if wanted and wanted in each] or difflib.get_close_matches(wanted, known, 3, 0.5)
    guess = f" Did you mean {' or '.join(known[each].name for each in nearest[:3])}?" if nearest else ""
    raise BadInputError(
        f"Snug knows no GPU {name!r}.{guess} `snug gpus` lists the known ones, and a JSON file can describe another."
    )


def _plain(name: str) -> str:
    return _BRANDS.sub("", re.sub("[^a-z0-9]", "", name.lower()))
