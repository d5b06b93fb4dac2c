"""These read the fields that several writers' configs have: sizes of groups, and lists of modules."""

import re
from collections.abc import Iterable, Sequence

from snugllm.checkpoint.config import Config
from snugllm.spec.errors import as_bad_input
from snugllm.spec.formats import WHOLE, WeightFormat
from snugllm.spec.quantisation import EVERY_MODULE, Quantisation, Scheme

HEAD = "lm_head"
ROUTED_EXPERTS = re.compile(r".*\.experts\.")

_NARROWEST_GROUP = 32  # the depth of one fp8 matrix instruction


def read_block(config: Config, field: str) -> tuple[int, int]:
    rows, columns = config.get(field, tuple[int, int])
    if not 1 <= rows < WHOLE:
        raise config.error(f"{field} cannot have {rows} rows")
    return rows, checked_group(config, columns)


def checked_group(config: Config, size: int) -> int:
    if size == -1:
        return WHOLE
    if size < _NARROWEST_GROUP or size.bit_count() != 1:
        raise config.unsupported(f"scales for groups of {size} (which is no power of two from {_NARROWEST_GROUP} up)")
    return size


def everywhere(config: Config, stored_as: Iterable[WeightFormat]) -> Quantisation:
    """Give these formats to every module but the config's exceptions."""
    names = config.get(config.spelling("modules_to_not_convert", "ignored_layers"), list[str], [])
    return Quantisation((Scheme(EVERY_MODULE, tuple(stored_as)),), loose_names(names))


def loose_names(names: Sequence[str]) -> re.Pattern[str] | None:
    """A loose name is any run of whole parts of a module's name, where * stands for anything."""
    parts = "|".join(re.escape(name.strip(".")).replace(r"\*", ".*") for name in names)
    return re.compile(rf"(.*\.)?({parts})(\.|$)") if names else None


def names_or_patterns(config: Config, entries: Iterable[str]) -> re.Pattern[str]:
    """Entries are modules' names, or regular expressions after "re:"."""
    patterns = [entry[3:] if entry.startswith("re:") else re.escape(entry) + "$" for entry in entries]
    with as_bad_input(f"In {config.origin}, a module's pattern is no regular expression", re.error):
        return re.compile("|".join(f"(?:{pattern})" for pattern in patterns) or "(?!)")


def with_head(schemes: Sequence[Scheme]) -> tuple[Scheme, ...]:
    """List the head in the first scheme that covers it. This is for a config that would name it as an exception."""
    for scheme in schemes:
        if scheme.covers(HEAD):
            return Scheme(frozenset({HEAD}), scheme.formats), *schemes
    return tuple(schemes)
