"""`flags.toml` has a rule for each flag of vLLM and its kin, and `llama_cpp.toml` for each of llama.cpp."""

import re
import tomllib
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from importlib.resources import files

import msgspec

ARGPARSE_TABLE = "flags.toml"
LLAMA_CPP_TABLE = "llama_cpp.toml"

_SHORTEST_ABBREVIATION = 6


class Rule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`flags.toml` describes the fields."""

    flags: tuple[str, ...]
    maps_to: str = ""
    key: str = ""
    read: str = "text"
    no_effect: str = ""
    refused: str = ""
    unless: str = ""
    needless_if: str = ""
    repeats: bool = False
    defaults: tuple[str, ...] = ()


@cache
def rules(table: str) -> list[Rule]:
    contents = tomllib.loads(files("snugllm.compat").joinpath(table).read_text(encoding="utf-8"))
    return msgspec.convert(contents["rule"], list[Rule])


def plain(flag: str) -> str:
    """Return a flag's name as the tables spell it. A variable such as LLAMA_ARG_CTX_SIZE stands for a flag."""
    variable = re.fullmatch(r"(?:LLAMA_ARG|LLAMA|VLLM)_([A-Z0-9_]+)", flag)
    return (variable[1].lower() if variable else flag).lstrip("-").replace("_", "-")


def affirmed(flag: str) -> str:
    """Return a flag's plain name, without the `no-` that would turn it off."""
    return plain(flag).removeprefix("no-")


def is_negated(flag: str) -> bool:
    return plain(flag).startswith("no-")


def find_rule(flag: str, table: str = ARGPARSE_TABLE) -> Rule | None:
    """Find a flag by its whole name, by a pattern, or by an abbreviation that fits one rule, as argparse would."""
    return _find_rule(affirmed(flag), table)


@lru_cache(maxsize=1024)
def _find_rule(name: str, table: str) -> Rule | None:
    for rule in rules(table):
        if name in rule.flags:
            return rule
    for rule in rules(table):
        if any(fnmatchcase(name, pattern) for pattern in rule.flags if "*" in pattern or "[" in pattern):
            return rule
    if table != ARGPARSE_TABLE or len(name) < _SHORTEST_ABBREVIATION:
        return None
    longer = [rule for rule in rules(table) if any(each.startswith(name) for each in rule.flags)]
    return longer[0] if len(longer) == 1 else None
