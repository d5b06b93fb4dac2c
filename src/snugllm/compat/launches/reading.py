"""One reading of `--from-command` keeps within limits, and notes what it had to leave out."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from snugllm.spec.errors import BadInputError

LONGEST_TEXT = 128 * 1024  # bytes of the text, or of one file
DEEPEST_NESTING = 64
MOST_STEPS = 100_000
MOST_CHARACTERS = 4 * 1024 * 1024  # that are parsed, and that expansions give, in all


class Reading:
    def __init__(self) -> None:
        self.warnings: list[str] = []
        self.expanded: set[str] = set()  # names of the variables that the script itself has used
        self._steps = 0
        self._characters = 0
        self._depth = 0

    def spend(self, *, steps: int = 1, characters: int = 0) -> None:
        self._steps += steps
        self._characters += characters
        if self._steps > MOST_STEPS:
            raise _beyond(f"takes more than {MOST_STEPS:,} steps to follow")
        if self._characters > MOST_CHARACTERS:
            raise _beyond(f"expands to more than {MOST_CHARACTERS:,} characters")

    @contextmanager
    def nested(self) -> Iterator[None]:
        self.spend()
        self._depth += 1
        try:
            require_shallow(self._depth)
            yield
        finally:
            self._depth -= 1

    def companion(self, path: Path, *, called: str) -> str:
        """Return a file of variables that the launch refers to. One that is not there is empty, with a warning."""
        try:
            if path.is_file():
                text = read_file(path)
                self.spend(characters=len(text))
                return text
        except OSError:
            pass
        self.warnings.append(f"Snug cannot read {called}, so any variables in that file count as not set.")
        return ""


def read_file(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(LONGEST_TEXT + 1)
    require_short(len(data), name=path.name)
    text = data.decode(json.detect_encoding(data), errors="replace")
    require_text(text, name=path.name)
    return text


def require_text(text: str, *, name: str) -> None:
    if "\0" in text:
        raise BadInputError(f"--from-command reads text, and {name} holds a zero byte. Save it as UTF-8.")


def require_short(size: int, *, name: str) -> None:
    if size > LONGEST_TEXT:
        raise _beyond(f"reads at most {LONGEST_TEXT // 1024} KiB, and {name} is longer")


def require_shallow(depth: int) -> None:
    if depth > DEEPEST_NESTING:
        raise _beyond(f"is nested more than {DEEPEST_NESTING} levels deep")


def _beyond(problem: str) -> BadInputError:
    return BadInputError(f"--from-command {problem}. Give it only the launch line and its variables.")
