"""Progress and notices for people. They go to standard error, so that output can be piped."""

import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

_stderr = Console(stderr=True, markup=False, highlight=False, emoji=False)


def notice(message: str) -> None:
    _stderr.print(message, soft_wrap=True)


def warn(message: str) -> None:
    notice(f"Warning: {message}")


def be_quiet() -> None:
    """For every rank but the first, which would say the same."""
    _stderr.quiet = True


def traceback_if_asked() -> None:
    """Print the exception that is being handled."""
    if os.environ.get("SNUG_TRACEBACK") == "1":
        traceback.print_exc()


def restore_cursor() -> None:
    """A progress bar hides the cursor, and a process that is killed cannot show it again."""
    _stderr.show_cursor()


@contextmanager
def progress_bar(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function that advances the bar."""
    columns = (description, BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    with Progress(*columns, console=_stderr, redirect_stdout=False, disable=total == 0) as progress:
        task = progress.add_task(description, total=total)
        yield lambda amount: progress.advance(task, amount)
