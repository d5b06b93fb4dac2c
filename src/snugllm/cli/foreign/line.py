"""The engine's command is found among the pasted ones, and its words are sorted into flags."""

import re
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from snugllm.cli.foreign.shell import Word, split_commands
from snugllm.spec.errors import BadInputError

_SUBCOMMANDS = {("sglang", "serve"), ("vllm", "serve"), ("kt", "run")}
_MODULE = re.compile(
    r"(\S*/)?(sglang[./]launch_server|vllm[./]entrypoints[./]\S*api_server|ktransformers[./]server[./]main"
    r"|(ktransformers\.)?local_chat)(\.py)?"
)
# These images start the server themselves, so their flags follow with no command.
_IMAGE = re.compile(r"\S*vllm-openai\S*|vllm/vllm\S*")
_VARIABLE = re.compile(r"(?:--env=|-e)?([A-Za-z_]\w*)=.*", re.DOTALL)
_FLAG = re.compile(r"(--[A-Za-z][\w-]*|-[a-z][a-z_-]*|-[A-Z]\d?)(?:\.([\w.+-]+))?(?:(?:=|\s+)(.*))?", re.DOTALL)
_UNREMARKABLE = re.compile(r"-.*|export|env|nohup|exec|sudo|python[\d.]*|sglang|vllm|serve|kt|run|ktransformers")


@dataclass(frozen=True)
class Flag:
    name: str  # as it was typed
    key: str | None  # the b.c of --a.b.c
    values: list[Word]


@dataclass
class Line:
    positional: list[Word] = field(default_factory=list)
    flags: list[Flag] = field(default_factory=list)
    variables: list[str] = field(default_factory=list)  # only names, since values may be secret
    programs: list[str] = field(default_factory=list)  # those before, around and after the engine


def read_line(text: str) -> Line:
    commands = _unwrapped(text)
    if not commands:
        raise BadInputError("--from-command is empty. Give it an SGLang, vLLM or KTransformers launch line.")
    starts = [_arguments_start([word.text for word in words]) for words in commands]
    launches = len(starts) - starts.count(None)
    if launches != 1:
        raise BadInputError(
            f"--from-command holds {launches or 'no'} launch lines, and needs one: `python -m sglang.launch_server`, "
            "`sglang serve`, `vllm serve`, `kt run` or the like, with its flags."
        )
    line = Line()
    for words, start in zip(commands, starts, strict=True):
        _read_surroundings([word.text for word in words[:start]], line)
        if start is not None:
            _read_arguments(words[start:], line)
    return line


def _unwrapped(text: str) -> list[list[Word]]:
    """Return the text's commands, with those of the script in any `bash -c SCRIPT`."""
    commands = []
    for words in split_commands(text):
        if len(words) > 2 and words[-2].text in ("-c", "-lc"):
            commands += [words[:-2], *split_commands(words[-1].text)]
        else:
            commands.append(words)
    return commands


def _arguments_start(words: list[str]) -> int | None:
    """Return where the engine's arguments start, or None if the command launches no engine."""
    if words[0].startswith("-"):
        return 0
    for at, (before, word) in enumerate(zip(["", *words], words, strict=False)):
        if _MODULE.fullmatch(word) or (PurePosixPath(before).name, word) in _SUBCOMMANDS:
            return at + 1
    images = [at for at, word in enumerate(words) if _IMAGE.fullmatch(word)]
    if "run" in words and images:
        return images[-1] + 1
    # Folders and environments are called ktransformers too, but no --model_path follows them.
    if "ktransformers" in words and any(re.match("--model[_-]path", word) for word in words):
        return words.index("ktransformers") + 1
    return None


def _read_surroundings(words: list[str], line: Line) -> None:
    programs = []
    for before, word in zip(["", *words], words, strict=False):
        variable = _VARIABLE.fullmatch(word)
        if variable:
            line.variables.append(variable[1])
        elif before in ("-e", "--env", "export") and word.isidentifier():
            line.variables.append(word)
        elif not _UNREMARKABLE.fullmatch(PurePosixPath(word).name) and not _MODULE.fullmatch(word):
            programs.append(PurePosixPath(word).name)
    line.programs += programs[:1]  # The rest are its arguments.


def _read_arguments(words: list[Word], line: Line) -> None:
    values = line.positional
    for word in words:
        found = _FLAG.fullmatch(word.text)
        if found:
            name, key, value = found.groups()
            values = [] if value is None else [Word(value, word.known)]
            line.flags.append(Flag(name=name, key=key, values=values))
        else:
            values.append(word)
