"""A launch's words are sorted into flags, with those that its variables and its file of options add."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from snugllm.compat.config_file import read_config_file
from snugllm.compat.launches.finding import ForeignLaunch
from snugllm.compat.launches.words import Word, names_a_secret, resolved
from snugllm.compat.table import ARGPARSE_TABLE, find_rule
from snugllm.spec.errors import BadInputError, as_bad_input

_FLAG = re.compile(r"(--[A-Za-z][\w-]*|-[A-Za-z][a-z_-]*|-[A-Z]\d)(?:\.([\w.+-]+))?(?:(?:=|\s+)(.*))?", re.DOTALL)
_MOST_KEYS = 32  # in --a.b.c


@dataclass(frozen=True)
class Flag:
    name: str  # as it was typed
    key: str | None  # the b.c of --a.b.c
    values: list[Word]
    is_from_file: bool = False


@dataclass
class Line:
    table: str
    positional: list[Word] = field(default_factory=list)
    flags: list[Flag] = field(default_factory=list)
    variables: list[str] = field(default_factory=list)  # that are no flags; only names, since values may be secret
    programs: list[str] = field(default_factory=list)


def read_line(launch: ForeignLaunch) -> Line:
    """The flags come in the order in which they override each other."""
    line = Line(launch.engine.table, programs=launch.programs)
    for name, value in launch.variables.items():
        if not re.fullmatch(launch.engine.variables, name):
            line.variables.append(name)
        elif resolved(value.marked) != "" or (value.gap and names_a_secret(name)):
            line.flags.append(Flag(name, None, [value]))
    typed = _read_arguments(launch.arguments, line)
    files = [flag for flag in typed if flag.name == "--config" and line.table == ARGPARSE_TABLE]
    if files:
        line.flags += _read_file(files[-1], launch)
    line.flags += [flag for flag in typed if flag not in files[-1:]]
    return line


def value_of(flag: Flag) -> str:
    """Return a flag's value. Its text is never quoted, since some of it may be secret."""
    if flag.values and flag.values[0].gap:
        raise ValueError(f"Snug cannot resolve {flag.values[0].gap}. Set it, write the value out, or give Snug's flag.")
    if not flag.values or not flag.values[0].text:
        raise ValueError("it has no value.")
    if flag.values[0].is_secret and not names_a_secret(flag.name):
        raise ValueError(
            "its value comes from a variable that is named like a secret. Rename that, or give Snug's flag."
        )
    return flag.values[0].text


def _read_arguments(words: list[Word], line: Line) -> list[Flag]:
    flags: list[Flag] = []
    values = line.positional
    for word in words:
        found = _FLAG.fullmatch(word.marked) or (None if word.gap else _FLAG.fullmatch(word.text))
        may_be_key = word.is_secret or (flags and names_a_secret(flags[-1].name) and not values)
        if found and (not may_be_key or (found[1].startswith("--") and find_rule(found[1], line.table))):
            name, key, value = found.groups()
            if key and key.count(".") >= _MOST_KEYS:
                raise BadInputError(f"Cannot take {name} from the line: it has more than {_MOST_KEYS} dotted keys.")
            values = [] if value is None else [Word(value)]
            flags.append(Flag(name=name, key=key, values=values))
        elif word.gap and word.marked.startswith("-"):
            raise BadInputError(f"Snug cannot resolve {word.gap}, and that holds flags of the launch. Write them out.")
        else:
            values.append(word)
    return flags


def _read_file(flag: Flag, launch: ForeignLaunch) -> list[Flag]:
    with as_bad_input("Cannot take --config from the line", ValueError):
        path = Path(launch.outer_path(value_of(flag)))
    flags = []
    for key, value in read_config_file(path).items():
        name = key.lstrip("-")
        if value is None or (value is False and name.startswith(("no-", "no_"))):
            continue
        name = f"--no-{name}" if value is False else f"--{name}"
        flags.append(Flag(name, None, _as_words(value), is_from_file=True))
    return flags


def _as_words(value: Any) -> list[Word]:
    items = [] if isinstance(value, bool) else value if isinstance(value, list) else [value]
    return [Word(item if isinstance(item, str) else json.dumps(item, default=str)) for item in items]
