"""An argument of vLLM's that is not one of Snug's own is judged as in a launch line, but more strictly.

A launch line may do with a warning about a flag that is unknown or that changes the answer. Here either is refused.
"""

import json
import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from snugllm.compat.table import find_rule, plain
from snugllm.compat.translate import Translation
from snugllm.spec.errors import BadInputError, as_bad_input
from snugllm.spec.options import Options, flag
from snugllm.spec.server_options import FLAGS, KEY_VARIABLE

_VLLMS_KEY = "VLLM_API_KEY"

# vLLM has more values for these options than Snug has, such as the dtype `half`.
_WITH_MORE_VALUES = ("dtype", "kv_cache_dtype", "quantization", "load_format", "attention_backend")

_SAMPLING = "Snug takes its defaults for sampling from generation_config.json. Remove it, and set them in each request."
_UNSUPPORTED = "it changes the answer, and Snug has no such setting. Remove it."
_REFUSED: dict[str, tuple[str, tuple[str, ...]]] = {
    # Each pattern has the reason, and the values that ask for nothing.
    "generation-config": (_SAMPLING, ("auto",)),
    "override-generation-config": (_SAMPLING, ("{}",)),
    "sampling-defaults": (_SAMPLING, ("model",)),
    "preferred-sampling-params": (_SAMPLING, ()),
    "max-new-tokens": (_SAMPLING, ()),
    "temperature": (_SAMPLING, ()),
    "top-[pk]": (_SAMPLING, ()),
    "force-think": (_UNSUPPORTED, ()),
    "tokenizer-mode": (_UNSUPPORTED, ("auto", "hf", "slow")),
    "config-format": (_UNSUPPORTED, ("auto", "hf")),
    "chat-template-content-format": (_UNSUPPORTED, ("auto", "string")),
    "logprobs-mode": (_UNSUPPORTED, ("raw_logprobs",)),
    "logits-processors": (_UNSUPPORTED, ()),
    "disable-sliding-window": (_UNSUPPORTED, ()),
    "response-role": (_UNSUPPORTED, ("assistant",)),
    "*lora*": ("Snug has no LoRA. Merge the adapter into the checkpoint, and remove it.", ()),
    "middleware": ("Snug runs no middleware, and would serve less protected. Put a proxy in front.", ()),
    "uds": ("Snug listens only on a port, which a file's permissions do not guard. Use --port and --api-key.", ()),
}
_NEEDLESS = (
    # These are vLLM's too, and the table of launch lines does not have them.
    *("max-logprobs", "use-tqdm-on-load", "model-impl", "ignore-patterns", "max-parallel-loading-workers"),
    *("optimization-level", "performance-mode", "kernel-config", "max-seq-len-to-capture", "disable-cascade-attn"),
    *("*-partial-prefills", "long-prefill-token-threshold", "prefix-caching-hash-algo", "use-v2-block-manager"),
    *("disable-hybrid-kv-cache-manager", "mamba-cache-mode", "enable-sleep-mode", "skip-mm-profiling"),
    *("allowed-media-domains", "enable-prompt-tokens-details", "enable-request-id-headers", "max-log-len"),
    *("enable-server-load-tracking", "enable-tokenizer-info-endpoint", "disable-fastapi-docs"),
    *("disable-uvicorn-access-log", "disable-frontend-multiprocessing"),
)


@dataclass(frozen=True)
class Argument:
    """This is a flag and the words that are its values."""

    name: str  # as it was typed, with its dashes
    values: tuple[str, ...] = ()

    @classmethod
    def of(cls, key: str, value: Any) -> "Argument":
        """Write a keyword argument, or an entry of a file of options, as a flag."""
        if isinstance(value, bool):
            return cls(f"--{key}" if value else f"--no-{key}")
        items = value if isinstance(value, list | tuple | set) else [value]
        with as_bad_input(f"{key} cannot be written as JSON", TypeError, ValueError):
            words = [json.dumps(item, default=str) if isinstance(item, dict | list) else str(item) for item in items]
        return cls(f"--{key}", tuple(words))

    @property
    def key(self) -> str:
        """This is the name without dashes before it, `no-`, or the keys that follow a dot."""
        return plain(self.name).removeprefix("no-").partition(".")[0]

    @property
    def is_negated(self) -> bool:
        return plain(self.name).startswith("no-")

    @property
    def option(self) -> str:
        """This is the option of Snug's that a flag of another engine sets, if any."""
        rule = find_rule(self.key)
        return rule.maps_to if rule else ""

    @property
    def is_known(self) -> bool:
        return find_rule(self.key) is not None or _matching(self.key, [*_REFUSED, *_NEEDLESS]) is not None


def is_foreign_value(option: str, value: Any) -> bool:
    """Tell whether a value of one of Snug's own options may be vLLM's word, and is not Snug's."""
    if option not in _WITH_MORE_VALUES or not isinstance(value, str):
        return False
    try:
        Options.parse(**{option: value})
    except BadInputError:
        return True
    return False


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
    values, warnings = adopt(foreign, chosen | {"model": model}, serving=False)
    return own | values, warnings


def is_unset(value: Any) -> bool:
    return value is None or (isinstance(value, list | tuple | set | dict) and not value)


def adopt(
    arguments: Sequence[Argument], given: Mapping[str, Any], *, serving: bool
) -> tuple[dict[str, Any], list[str]]:
    """Return the options that the arguments add to those `given`, and warnings that name those which have no effect."""
    words = []
    needless = []
    for argument in arguments:
        _refuse_if_needed(argument, given)
        if find_rule(argument.key):
            words += [argument.name, *argument.values]
        else:
            needless.append(argument.name)
    warnings = [f"Not used: {', '.join(needless)} (Snug needs no such setting)."] if needless else []
    if not words:
        return {}, warnings
    try:
        line = Translation(shlex.join(["vllm", "serve", *words]), given, serving=serving)
    except BadInputError as error:
        raise BadInputError(str(error).replace(" from the line:", ":")) from None
    return line.values, [*line.warnings, *warnings]


def refuse_to_drop_vllms_key(api_key: str | None) -> None:
    if os.environ.get(_VLLMS_KEY) and api_key is None and KEY_VARIABLE not in os.environ:
        raise BadInputError(
            f"{_VLLMS_KEY} is set, and Snug, which does not read it, would serve without a key. "
            f"Set {KEY_VARIABLE} or give --api-key, or unset {_VLLMS_KEY}."
        )


def _refuse_if_needed(argument: Argument, given: Mapping[str, Any]) -> None:
    pattern = _matching(argument.key, _REFUSED)
    if pattern and not argument.is_negated:
        reason, neutral = _REFUSED[pattern]
        if " ".join(argument.values) not in neutral:
            raise BadInputError(f"Cannot take {argument.name}: {reason}")
    if argument.option in given:
        other = "MODEL" if argument.option == "model" else flag(argument.option)
        raise BadInputError(f"{argument.name} sets {other}, which is given as well. Give only one of them.")


def _matching(key: str, patterns: Iterable[str]) -> str | None:
    return next((pattern for pattern in patterns if fnmatchcase(key, pattern)), None)
