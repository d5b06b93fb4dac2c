"""These commands only change a shell's variables or print a path, so Snug works out what they would do."""

import os
import posixpath

from snugllm.compat.launches.shell.arithmetic import whole_number
from snugllm.compat.launches.shell.conditions import decide
from snugllm.compat.launches.shell.state import ARGUMENTS, State
from snugllm.compat.launches.words import Word, part_of, resolved, unresolved

EXPORTS_ALL = "-a"  # the variable that `set -a` sets


def apply(words: list[str], state: State, *, line: int, fed: str | None) -> bool:
    """Do to the state what a command would, and tell whether it is one of these. `fed` is its `<<<`."""
    variables = state.variables
    status: bool | None = True
    match words:
        case [":" | "true", *_]:
            pass
        case ["false", *_]:
            status = False
        case ["getopts", *_] if not variables[ARGUMENTS]:
            status = False
        case ["test", *rest]:
            status = decide(rest, state)
        case ["shift", *rest]:
            variables[ARGUMENTS] = variables[ARGUMENTS][whole_number("".join(rest) or "1") :]
        case ["set", "--", *rest]:
            variables[ARGUMENTS] = tuple(rest)
        case ["set", first, *rest]:
            if "a" in first or "allexport" in rest:
                variables[EXPORTS_ALL] = ("1",) if first.startswith("-") else ()
        case ["cd" | "pushd", *_, folder] if folder != "-":
            variables["PWD"] = (_absolute(folder, state),)
        case ["read", *_, "-a" | "-ra", name] if fed is not None and state.text("IFS") in ("", " ", ",", ":", ";"):
            separator = state.text("IFS").strip() or None
            items = fed.split(separator) if resolved(fed) != "" else []
            variables[name] = tuple(part_of(fed, item) for item in items)
        case ["read" | "mapfile" | "readarray" | "getopts" | "let", *rest] | ["printf", "-v", *rest]:
            for name in {word.partition("=")[0] for word in (*rest, "OPTARG")}:
                if name.isidentifier():
                    variables[name] = (unresolved(f"${name}, which the script gets from `{words[0]}` at line {line}"),)
            status = None
        case _:
            return False
    state.status = status
    return True


def output(words: list[str], state: State) -> str | None:
    """Return what a command would print, or None if it would have to run."""
    match words:
        case ["echo", *rest] if not rest or not rest[0].startswith("-"):
            return " ".join(rest)
        case ["pwd"] | ["pwd", "-P"]:
            return state.text("PWD")
        case ["nproc"]:
            return str(len(os.sched_getaffinity(0)))
        case ["dirname" | "basename", *_, path] if Word(path).gap:
            return path
        case ["dirname", path] | ["dirname", "--", path]:
            return part_of(path, posixpath.dirname(path.rstrip("/"))) or ("/" if path.startswith("/") else ".")
        case ["basename", path] | ["basename", "--", path]:
            return posixpath.basename(path.rstrip("/"))
        case ["realpath", path] | ["readlink", "-f", path]:
            place = state.path(path)
            return None if place is None else os.path.realpath(place)
    return None


def _absolute(folder: str, state: State) -> str:
    if Word(folder).gap:
        return folder
    return posixpath.normpath(posixpath.join(state.text("PWD"), folder))
