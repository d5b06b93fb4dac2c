"""A line is a list of flags. Those of a launch come from its words, its variables and its file of options."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from snugllm.compat.arguments import Argument
from snugllm.compat.config_file import read_config_file
from snugllm.compat.launches.finding import ForeignLaunch, find_launch
from snugllm.compat.launches.reading import Reading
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

    @classmethod
    def of(cls, argument: Argument, *, is_from_file: bool = False) -> "Flag":
        name, _, key = argument.name.partition(".")
        return cls(name, key or None, [Word(value) for value in argument.values], is_from_file)

    def __post_init__(self) -> None:
        if self.key and self.key.count(".") >= _MOST_KEYS:
            raise BadInputError(f"Cannot take {self.name}: it has more than {_MOST_KEYS} dotted keys.")


@dataclass
class Line:
    table: str = ARGPARSE_TABLE
    launch: ForeignLaunch | None = None  # None if the flags were given to Snug itself
    positional: list[Word] = field(default_factory=list)
    flags: list[Flag] = field(default_factory=list)
    variables: list[str] = field(default_factory=list)  # that nothing uses; only names, since values may be secret
    warnings: list[str] = field(default_factory=list)


def read_line(text: str) -> Line:
    """Read what `--from-command` is given. The flags come in the order in which they override each other."""
    reading = Reading()
    launch = find_launch(text, reading)
    line = Line(launch.engine.table, launch, warnings=list(dict.fromkeys(reading.warnings)))
    for name, value in launch.variables.items():
        if re.fullmatch(launch.engine.variables, name):
            if resolved(value.marked) != "" or (value.gap and names_a_secret(name)):
                line.flags.append(Flag(name, None, [value]))
        elif name not in reading.expanded:
            line.variables.append(name)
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
    return [Flag.of(Argument.of(key, value), is_from_file=True) for key, value in read_config_file(path).items()]
