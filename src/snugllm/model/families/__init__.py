"""Each file here is a family. Its `READERS` give, for each `model_type`, the function that reads such a config."""

import importlib
import pkgutil
from collections.abc import Callable
from functools import cache

from snugllm.checkpoint.config import Config
from snugllm.model.spec import ModelSpec
from snugllm.spec.errors import BadInputError


@cache
def readers() -> dict[str, Callable[[Config], ModelSpec]]:
    found: dict[str, Callable[[Config], ModelSpec]] = {}
    for module in pkgutil.iter_modules(__path__):
        found |= importlib.import_module(f"{__name__}.{module.name}").READERS
    return found


def read_model(config: Config) -> ModelSpec:
    family = config.get("model_type", str)
    if family not in readers():
        architectures = "".join(f" ({name})" for name in config.get("architectures", list[str], []))
        raise BadInputError(
            f"Snug does not support the architecture {family}{architectures} of {config.origin}. "
            f"Use a model of one of these families: {', '.join(sorted(readers()))}."
        )
    return readers()[family](config)
