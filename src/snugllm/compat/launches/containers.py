"""A container has paths and ports of its own, and Snug runs outside it. `docker run` describes one."""

import io
import os.path
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from dotenv import dotenv_values

from snugllm.compat.launches.reading import Reading
from snugllm.compat.launches.shell.script import Command
from snugllm.compat.launches.words import Word, guarded, unset

_RUNNERS = ("docker", "podman", "nerdctl", "nvidia-docker")
# Every other option of `docker run` takes a value.
_SWITCH = re.compile(
    r"-[ditPq]+|--(rm|detach|interactive|tty|privileged|init|read-only|publish-all|replace|quiet|sig-proxy"
    r"|no-healthcheck|oom-kill-disable|disable-content-trust|use-api-socket)"
)
_IMAGE = re.compile(r"\w[^/:]*[/:]")  # and not a program
_PORTS = re.compile(r"(?:(?:\[?(?P<address>.*?)\]?:)?(?P<outer>[^:]*):)?(?P<inner>[^:/]+)(?:/tcp)?")
_EVERY_ADDRESS = ("", "0.0.0.0", "::")


@dataclass(frozen=True)
class Published:
    """A port that is published leads from the machine into the container."""

    address: Word
    outer: Word
    inner: Word

    @property
    def is_on_every_address(self) -> bool:
        return not self.address.gap and self.address.text in _EVERY_ADDRESS


@dataclass
class Container:
    """All of its text has marks."""

    name: str = ""  # of a Compose service
    image: str = ""
    entrypoint: list[str] = field(default_factory=list)
    command: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    folder: str = "/"
    mounts: dict[str, str] = field(default_factory=dict)  # The machine's path for each of the container's.
    ports: list[Published] = field(default_factory=list)
    shares_network: bool = False

    def mount(self, outer: str, inner: str, *, folder: str) -> None:
        """A name with no slash is one of Docker's own volumes, whose place Snug does not know."""
        if "/" in outer or outer.startswith((".", "~")) or Word(outer).gap:
            self.mounts[inner] = outer if Word(outer).gap else str(Path(folder, os.path.expanduser(outer)))  # noqa: PTH111

    def mount_short(self, text: str, *, folder: str) -> None:
        outer, has_inner, rest = text.partition(":")
        if has_inner:
            self.mount(outer, rest.partition(":")[0], folder=folder)

    def publish_short(self, text: str) -> None:
        """Read `[[ADDRESS:]OUTER:]INNER`."""
        found = _PORTS.fullmatch(text) if text.count(":") < 16 else None
        if found:
            self.ports.append(Published(*(Word(found[part] or "") for part in ("address", "outer", "inner"))))

    def outer_path(self, path: PurePosixPath) -> Word | None:
        """Return where the machine has one of the container's files, if that is mounted."""
        holders = [inner for inner in self.mounts if path.is_relative_to(inner)]
        if not holders:
            return None
        inner = max(holders, key=len)
        return Word(str(PurePosixPath(self.mounts[inner], path.relative_to(inner))))

    def published(self, port: int) -> Published | None:
        """Return how a port is published. One that cannot be resolved may be this one."""
        candidates = [each for each in self.ports if each.inner.gap or each.inner.text == str(port)]
        return min(candidates, key=lambda each: bool(each.inner.gap), default=None)


def read_variables(path: Word, reading: Reading, *, called: str) -> dict[str, str]:
    """Return the variables in a file such as `.env`."""
    if path.gap:
        reading.warnings.append(f"Snug cannot read {called}, since it cannot resolve {path.gap}.")
        return {}
    text = io.StringIO(reading.companion(Path(path.text), called=called))
    return {name: value for name, value in dotenv_values(stream=text, interpolate=False).items() if value is not None}


def docker_run(command: Command, environment: Mapping[str, str], reading: Reading) -> Container | None:
    """Return the container that a command would start, if it starts one."""
    words = command.words
    if "run" not in words:
        return None
    start = words.index("run")
    before = [Word(word) for word in words[:start]]
    if "compose" in words[:start] or not any(word.gap or PurePosixPath(word.text).name in _RUNNERS for word in before):
        return None
    options, image, inner_command = _parts_of_run(words[start + 1 :])
    container = Container(image=image, command=inner_command)
    listed: dict[str, str] = {}
    for name, value in options:
        if Word(name).gap and not Word(name).is_unset:
            reading.warnings.append(f"Snug cannot resolve {Word(name).gap}, which may hold options of `docker run`.")
        match name:
            case "-e" | "--env":
                variable, has_own, own = value.partition("=")
                container.variables[variable] = own if has_own else environment.get(variable, unset(variable))
            case "--env-file":
                path = Word(str(PurePosixPath(command.folder, value)))
                listed |= read_variables(path, reading, called=f"the --env-file at line {command.line}")
            case "-v" | "--volume":
                container.mount_short(value, folder=command.folder)
            case "--mount":
                parts = {key: each for key, _, each in (part.partition("=") for part in value.split(","))}
                inner = parts.get("target") or parts.get("dst") or parts.get("destination", "")
                container.mount(parts.get("source") or parts.get("src", ""), inner, folder=command.folder)
            case "-p" | "--publish":
                container.publish_short(value)
            case "--network" | "--net":
                container.shares_network = value == "host"
            case "-w" | "--workdir":
                container.folder = value
            case "--entrypoint":
                container.entrypoint = [value]
    container.variables = {name: guarded(name, value) for name, value in (listed | container.variables).items()}
    return container


def _parts_of_run(words: list[str]) -> tuple[list[tuple[str, str]], str, list[str]]:
    """Return the options, the image and the command. A word that is not known is the image, unless another follows."""
    options: list[tuple[str, str]] = []
    unknown: tuple[int, int] | None = None  # where the last such word is, among the options and among the words
    at = 0
    while at < len(words):
        word = words[at]
        name, has_value, value = word.partition("=")
        if Word(word).gap and not Word(word).text:
            unknown = (len(options), at)
        elif not word.startswith("-"):
            if unknown is None or _IMAGE.match(word):
                return options, word, words[at + 1 :]
            break
        elif not name.startswith("--") and len(name) > 2 and name[1] in "epv":
            name, value = word[:2], word[2:]
        elif not has_value and not _SWITCH.fullmatch(name) and not "".join(words[at + 1 : at + 2]).startswith("--"):
            at += 1
            value = "".join(words[at : at + 1])
        options.append((name, value))
        at += 1
    if unknown is None:
        return options, "", []
    return options[: unknown[0]], words[unknown[1]], words[unknown[1] + 1 :]
