"""`flags.toml` has a rule for each flag."""

import tomllib
from fnmatch import fnmatchcase
from functools import cache
from importlib.resources import files

import msgspec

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
    defaults: tuple[str, ...] = ()


@cache
def rules() -> list[Rule]:
    table = tomllib.loads(files("snugllm.cli.foreign").joinpath("flags.toml").read_text(encoding="utf-8"))
    return msgspec.convert(table["rule"], list[Rule])


def plain(flag: str) -> str:
    return flag.lstrip("-").replace("_", "-")


def find_rule(flag: str) -> Rule | None:
    """Find a flag by its whole name, by a pattern, or by an abbreviation that fits one rule, as argparse would."""
    name = plain(flag).removeprefix("no-")
    for rule in rules():
        if name in rule.flags:
            return rule
    for rule in rules():
        if any(fnmatchcase(name, pattern) for pattern in rule.flags):
            return rule
    longer = [rule for rule in rules() if any(each.startswith(name) for each in rule.flags)]
    return longer[0] if len(longer) == 1 and len(name) >= _SHORTEST_ABBREVIATION else None
