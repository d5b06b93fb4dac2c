"""The names of GGUF files say which quantisation each holds, and which are the parts of one model.

A quantisation is matched as llama.cpp's `-hf OWNER/REPO:QUANT` matches it.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import PurePosixPath

from snugllm.checkpoint.gguf.files import Files
from snugllm.spec.errors import BadInputError

_PART = re.compile(r"(?P<stem>.+)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_QUANT = re.compile(r"(?:^|[-.])((?:UD-)?\w+)$", re.IGNORECASE)  # UD marks unsloth's mixtures.
_COMPANIONS = ("mmproj", "mtp-", "dflash-", "eagle3-", "dspark-")  # vision and drafts
_BITS = re.compile(r"[-._]i?q\d")


class SeveralModelsError(BadInputError):
    """A name stands for several models, which have these `names`."""

    def __init__(self, message: str, names: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.names = names


def is_model_file(name: str) -> bool:
    """Tell whether a file holds a model or a part of one, and not something that goes with a model."""
    file = PurePosixPath(name).name.lower()
    is_calibration = "imatrix" in file and not _BITS.search(file)  # A model may be named after its calibration.
    is_companion = is_calibration or any(word in file for word in _COMPANIONS)
    return file.endswith(".gguf") and not file.startswith(".") and not is_companion


def stem_of(name: str) -> str:
    """Return the name that all the files of a model share."""
    part = _PART.fullmatch(name)
    return part["stem"] if part else re.sub(r"\.gguf$", "", name, flags=re.IGNORECASE)


def parts_of(name: str, files: Files) -> list[str]:
    """Return all the files of the model to which this one belongs, in order. A missing one is refused."""
    part = _PART.fullmatch(name)
    if part is None or not 1 <= int(part["number"]) <= int(part["count"]):
        return [name]
    count = int(part["count"])
    parts = [f"{part['stem']}-{number:05}-of-{count:05}{part['suffix']}" for number in range(1, count + 1)]
    present = files.names()
    missing = [each for each in parts if each not in present]
    if missing:
        raise BadInputError(
            f"{files.place} is missing {len(missing)} of the model's {count} parts, first {missing[0]}. "
            "Finish the download or the copy."
        )
    return parts


def choose_in_folder(folder: str, names: Collection[str]) -> str:
    """Return a file of the folder's only model."""
    first, *others = _models(names).values()
    if others:
        files = [first, *others]
        message = f"{folder} holds several models in GGUF. Name one's file: {', '.join(files)}."
        raise SeveralModelsError(message, [str(PurePosixPath(folder, file)) for file in files])
    return first


def choose_in_repository(repository: str, quant: str, names: Collection[str]) -> str:
    """Return a file of the model in this quantisation. It may be left out where there is only one."""
    models = _models(names)
    if not models:
        raise BadInputError(f"{repository} has no model in GGUF. Name a repository that has, or leave out :{quant}.")
    matching = _matching(quant, models) if quant else list(models)
    if len(matching) == 1:
        return models[matching[0]]
    labels = _labels(models)
    if not matching:
        raise BadInputError(f"{repository} has no quantisation {quant}. It has: {', '.join(labels.values())}.")
    choices = ", ".join(labels[stem] for stem in matching)
    kind = f"that match {quant}" if quant else "in GGUF"
    message = f"{repository} has several models {kind}. Name one as {repository}:QUANT, of these: {choices}."
    raise SeveralModelsError(message, [f"{repository}:{labels[stem]}" for stem in matching])


def _models(names: Collection[str]) -> dict[str, str]:
    """Return a file of each model, by the name that its parts share. One that is there whole and split counts once."""
    models: dict[str, str] = {}
    for name in sorted(filter(is_model_file, names)):
        if _PART.fullmatch(name):
            models.setdefault(stem_of(name), name)
        else:
            models[stem_of(name)] = name
    return models


def _matching(quant: str, stems: Collection[str]) -> list[str]:
    """Return the models whose paths have this as a whole word, in any case. So F16 never matches BF16.

    Q4_K_M also matches UD-Q4_K_M, but only if no model is Q4_K_M itself.
    """
    word = re.compile(rf"(^|[-./]){re.escape(quant.removesuffix('.gguf'))}([-.]|$)", re.IGNORECASE)
    matching = [stem for stem in stems if word.search(stem)]
    exact = [stem for stem in matching if quant.upper() in (_quant(stem), stem.upper())]
    return exact or matching


def _labels(stems: Collection[str]) -> dict[str, str]:
    """Return what to write after the colon for each model: its quantisation, or its path if others share that."""
    uses = Counter(map(_quant, stems))
    return {stem: _quant(stem) if uses[_quant(stem)] == 1 else stem for stem in stems}


def _quant(stem: str) -> str:
    found = _QUANT.search(PurePosixPath(stem).name)
    return found[1].upper() if found else stem
