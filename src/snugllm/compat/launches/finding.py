"""The one launch is found in a text or a file, through any containers and shells around it."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from snugllm.compat.launches.compose import ComposeFile, is_compose
from snugllm.compat.launches.containers import Container, docker_run
from snugllm.compat.launches.engines import ForeignEngine, engine_of_image, find_engine, is_module
from snugllm.compat.launches.reading import Reading, read_file, require_short, require_text
from snugllm.compat.launches.shell.script import Command, Script
from snugllm.compat.launches.words import Word, guarded
from snugllm.spec.errors import BadInputError, as_bad_input

_ASSIGNMENT = re.compile(r"(?:--env=|-e)?([A-Za-z_]\w*)=(.*)", re.DOTALL)
_MARKDOWN_FENCE = re.compile(r"^```[a-z]*(?=[ \r]*$)", re.MULTILINE)
_SHELLS = ("bash", "sh", "zsh")
_WINDOWS_SCRIPTS = (".bat", ".cmd", ".ps1")
_UNREMARKABLE = re.compile(r"-.*|env|nohup|exec|sudo|set|python[\d.]*|sglang|vllm|serve|kt|run|ktransformers|llama-.*")
_WRAPPERS = ("docker", "podman", "numactl", "taskset", "conda", "uv", "srun", "torchrun")
_ONLY_PRINTS = ("echo", "printf", "pwd", "dirname", "basename")
_MOST_LISTED = 12


@dataclass
class ForeignLaunch:
    engine: ForeignEngine
    arguments: list[Word]
    variables: dict[str, Word]  # of its environment
    folder: str
    line: int
    container: Container | None
    programs: list[str] = field(default_factory=list)  # those before, around and after the engine

    def outer_path(self, text: str) -> str:
        """Return where this machine has a file that the launch names. A name that is no such file stays as it is."""
        if os.path.exists(text) and (self.container or Path(self.folder) == Path.cwd()):  # noqa: PTH110
            return text
        outer = self._outer(text)
        is_mounted_path = self.container and text.startswith("/")
        if outer and outer.gap and is_mounted_path:
            raise ValueError(f"it is in a volume, and Snug cannot resolve {outer.gap}.")
        if outer and not outer.gap and (is_mounted_path or os.path.exists(outer.text)):  # noqa: PTH110
            return outer.text
        return text

    def outer_folder(self, text: str) -> str:
        """Return where this machine has, or would have, a folder that the launch writes to."""
        outer = self._outer(text if self.container else os.path.expanduser(text))  # noqa: PTH111
        if outer is None or outer.gap or outer.is_secret:
            raise ValueError("Snug cannot tell where this machine has that folder.")
        return outer.text

    def _outer(self, text: str) -> Word | None:
        inner = PurePosixPath(self.folder, text)
        return self.container.outer_path(inner) if self.container else Word(str(inner))


def find_launch(given: str, reading: Reading) -> ForeignLaunch:
    """`given` is a text, a file's path, or `PATH:CHOICE`, which names a service or counts a script's launches."""
    require_short(len(given.encode(errors="replace")), name="the text")
    require_text(given, name="the text")
    path, choice = _file_and_choice(given.strip())
    search = _Finder(reading, obeys_exit=True)
    launches = search.launches(given, path)
    if not launches and search.has_scripts:
        reading.warnings.clear()
        search = _Finder(reading, obeys_exit=False)
        launches = search.launches(given, path)
        reading.warnings.append("On this machine the script would exit before its launch. Snug has read on.")
    launch = _choose(launches, choice)
    launch.programs = [] if launch.container and launch.container.name else search.programs
    return launch


class _Finder:
    def __init__(self, reading: Reading, *, obeys_exit: bool) -> None:
        self.programs: list[str] = []
        self.has_scripts = False
        self._reading = reading
        self._obeys_exit = obeys_exit
        self._follows_scripts = True  # A script's own helpers are not read.

    def launches(self, text: str, path: Path | None) -> list[ForeignLaunch]:
        here = Command([], {}, str(Path.cwd()), line=0)
        if path:
            text = _read(path)
            self._follows_scripts = False
        if not text.strip():
            raise BadInputError("--from-command is empty. Give it a launch line, a script or a Compose file.")
        text = _MARKDOWN_FENCE.sub("", text)
        if is_compose(text):
            compose = ComposeFile(text, path.parent.absolute() if path else Path.cwd(), os.environ, self._reading)
            return [launch for container in compose.containers() for launch in self._in_container(container, line=0)]
        return list(self._in_script(text, [str(path)] if path else [], here, os.environ, None))

    def _in_script(
        self,
        text: str,
        arguments: Sequence[str],
        shell: Command,
        inherited: Mapping[str, str],
        container: Container | None,
    ) -> Iterator[ForeignLaunch]:
        """`shell` is the command that starts the script, and `inherited` the environment that it finds."""
        self.has_scripts = True
        environment = {**inherited, **shell.variables, "PWD": shell.folder}
        self._reading.spend(characters=len(environment))
        for command in Script(environment, self._reading, obeys_exit=self._obeys_exit).commands(text, arguments):
            self._reading.spend(characters=len(shell.variables))
            command = replace(command, variables={**shell.variables, **command.variables})
            yield from self._in_command(command, inherited, container)

    def _in_container(self, container: Container, line: int) -> list[ForeignLaunch]:
        words = [*container.entrypoint, *container.command]
        if len(words) == 2 and words[0] in ("-c", "-lc") and " " in words[1]:  # The image starts a shell.
            words.insert(0, "sh")
        command = Command(words, container.variables, container.folder, line)
        has_program = bool(words) and not words[0].startswith("-")
        noted = len(self.programs)
        launches = self._in_command(command, {}, container) if has_program else []
        by_image = None if launches else engine_of_image(container)
        if not by_image:
            return launches
        del self.programs[noted:]  # That was a model's name.
        return [_launch(command, *by_image, container)]

    def _in_command(
        self, command: Command, inherited: Mapping[str, str], container: Container | None
    ) -> list[ForeignLaunch]:
        with self._reading.nested():
            words = [Word(word) for word in command.words]
            started = None if container else docker_run(command, {**inherited, **command.variables}, self._reading)
            if started:
                self._note(command, words[: command.words.index("run")])
                return self._in_container(started, command.line)
            found = find_engine(words)
            self._note(command, words[: found[1]] if found else words)
            if found:
                return [_launch(command, *found, container)]
            script = self._script_of(command, container)
            if not script:
                return []
            launches = list(self._in_script(*script, command, inherited, container))
            return launches if script[1] else [replace(launch, line=command.line) for launch in launches]

    def _script_of(self, command: Command, container: Container | None) -> tuple[str, list[str]] | None:
        """Return the text and the arguments of `bash -c TEXT`, of `bash FILE` or of `./FILE.sh`."""
        words = command.words
        for at, word in enumerate(words[:-1]):
            if re.fullmatch("-[a-z]{0,3}c[a-z]{0,3}", word) and _is_shell(words[:at]):
                return words[at + 1], words[at + 2 :]
        arguments = words[1:] if words[0] in _SHELLS else words
        if not (self._follows_scripts and arguments and (words[0] in _SHELLS or words[0].endswith(".sh"))):
            return None
        path = Path(command.folder, arguments[0])
        if container or not os.path.isfile(path):  # noqa: PTH113
            return None
        self._follows_scripts = False
        return _read(path), arguments

    def _note(self, command: Command, words: list[Word]) -> None:
        """Note the first word that is a program, since the rest are its arguments."""
        if command.is_captured or command.words[0] in _ONLY_PRINTS:
            return
        for word in words:
            name = PurePosixPath(word.text).name
            if name and not (_ASSIGNMENT.fullmatch(word.text) or _UNREMARKABLE.fullmatch(name) or is_module(word.text)):
                # Any other word may be a key that has lost its flag.
                is_program = name in _WRAPPERS or (name.isprintable() and shutil.which(name))
                self.programs.append(name if is_program and not word.is_secret else "other programs")
                return


def _is_shell(words: list[str]) -> bool:
    """Tell whether the words before `-c` start a shell. Python takes that flag too."""
    return any(PurePosixPath(word).name in (*_SHELLS, "su", "runuser") for word in words[-5:])


def _launch(command: Command, engine: ForeignEngine, start: int, container: Container | None) -> ForeignLaunch:
    variables = dict(command.variables)
    for found in filter(None, map(_ASSIGNMENT.fullmatch, command.words[:start])):  # as after `env` or `sudo`
        variables[found[1]] = guarded(found[1], found[2])
    arguments = [Word(word) for word in command.words[start:]]
    environment = {name: Word(value) for name, value in variables.items() if name.isidentifier()}
    return ForeignLaunch(engine, arguments, environment, command.folder, command.line, container)


def _file_and_choice(given: str) -> tuple[Path | None, str]:
    for name, choice in ((given, ""), given.rpartition(":")[::2]):
        name = os.path.expanduser(name)  # noqa: PTH111  pathlib raises for an unknown user, and for a long name.
        if os.path.exists(name):  # noqa: PTH110
            return Path(name), choice
    if re.fullmatch(r"[\w./~-]+\.(sh|bash|ya?ml)(:[\w.-]+)?", given):
        raise BadInputError(f"There is no file {given.partition(':')[0]} for --from-command to read.")
    return None, ""


def _read(path: Path) -> str:
    if path.suffix.lower() in _WINDOWS_SCRIPTS:
        raise BadInputError(f"{path} is a script for Windows, and Snug reads those for bash. Give its launch line.")
    with as_bad_input("--from-command cannot read its file", OSError):
        return read_file(path)


def _choose(launches: list[ForeignLaunch], choice: str) -> ForeignLaunch:
    if not launches:
        raise BadInputError(
            "--from-command reaches no launch lines, and needs one: `vllm serve`, `python -m sglang.launch_server`, "
            "`llama-server`, `kt run` or one of their images. If a script needs arguments, give 'bash FILE ARGUMENTS'."
        )
    services = [launch.container.name if launch.container else "" for launch in launches]
    names = [name if name and services.count(name) == 1 else str(at) for at, name in enumerate(services, start=1)]
    if choice in names:
        return launches[names.index(choice)]
    if len(launches) == 1 and not choice:
        return launches[0]
    listed = [
        f"{name} ({service or f'line {launch.line}'})" if name != service else name
        for name, service, launch in zip(names[:_MOST_LISTED], services, launches, strict=False)
    ]
    raise BadInputError(
        f"--from-command holds {len(launches)} launch lines, and needs one. "
        f"Give it FILE:CHOICE, with one of these: {', '.join(listed)}."
    )
