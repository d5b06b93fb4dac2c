"""vLLM's arguments are taken where they are given to Snug itself: to a command, in its `--config`, or to `LLM`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from snugllm.compat.arguments import Argument, is_unset
from snugllm.compat.line import Flag, Line
from snugllm.compat.translate import Translation
from snugllm.spec.errors import BadInputError
from snugllm.spec.options import Options, flag
from snugllm.spec.server_options import FLAGS, KEY_VARIABLE

_VLLMS_KEY = "VLLM_API_KEY"

# vLLM has more values for these options than Snug has, such as the dtype `half`.
_WITH_MORE_VALUES = ("dtype", "kv_cache_dtype", "quantization", "load_format", "attention_backend")


def adopt(arguments: Sequence[Argument], given: Mapping[str, Any], *, serving: bool) -> Translation:
    """Translate arguments that the table knows. None may set an option that is `given` under Snug's own name."""
    for argument in arguments:
        if argument.option in given:
            other = "MODEL" if argument.option == "model" else flag(argument.option)
            raise BadInputError(f"{argument.name} sets {other}, which is given as well. Give only one of them.")
    return Translation(Line(flags=[Flag.of(argument) for argument in arguments]), given, serving=serving)


def adopt_keywords(model: str, given: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return the arguments of `LLM` as Snug's options, and warnings that name those which have no effect."""
    names = {each.name for each in FLAGS}
    own = {}
    foreign = []
    for name, value in given.items():
        if name in names and not is_foreign_value(name, value):
            own[name] = value
        elif not Argument(name).is_known:
            own[name] = value  # The options refuse it, and suggest the nearest of their names.
        elif not is_unset(value):
            foreign.append(Argument.of(name, value))
    chosen = {name: value for name, value in own.items() if value is not None}
    adopted = adopt(foreign, chosen | {"model": model}, serving=False)
    return own | adopted.values, adopted.warnings


def is_foreign_value(option: str, value: Any) -> bool:
    """Tell whether a value of one of Snug's own options may be vLLM's word, and is not Snug's."""
    if option not in _WITH_MORE_VALUES or not isinstance(value, str):
        return False
    try:
        Options.parse(**{option: value})
    except BadInputError:
        return True
    return False


def refuse_to_drop_vllms_key(api_key: str | None) -> None:
    if os.environ.get(_VLLMS_KEY) and api_key is None and KEY_VARIABLE not in os.environ:
        raise BadInputError(
            f"{_VLLMS_KEY} is set, and Snug, which does not read it, would serve without a key. "
            f"Set {KEY_VARIABLE} or give --api-key, or unset {_VLLMS_KEY}."
        )
