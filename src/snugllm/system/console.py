"""Notices and progress bars go to standard error, so that a command's output can be piped.

Modules log their notices under `snugllm`. They are printed here unless the program has a handler of its own for them.
"""

import logging
import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

_stderr = Console(stderr=True, markup=False, highlight=False, emoji=False)
_logger = logging.getLogger("snugllm")


class StderrHandler(logging.Handler):
    """This handler prints each record as plain text, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        _stderr.print(prefix + self.format(record), soft_wrap=True)


def _is_routed(name: str) -> bool:
    """Return whether the records of the logger `name` reach a handler of the program's own."""
    logger: logging.Logger | None = logging.getLogger(name)
    while logger:
        if any(handler is not _default_handler for handler in logger.handlers):
            return True
        logger = logger.parent if logger.propagate else None
    return False


_default_handler = StderrHandler()
_default_handler.addFilter(lambda record: not _is_routed(record.name))
_logger.addHandler(_default_handler)


def show_notices() -> None:
    """Print every notice in a process of Snug's own, whatever a library does to the root logger."""
    _logger.setLevel(logging.INFO)
    _logger.propagate = False


@contextmanager
def notices_by_default() -> Iterator[None]:
    """Print notices as well as warnings within the block, unless the program has configured logging."""
    has_level = _logger.level != logging.NOTSET or _logger.getEffectiveLevel() != logging.WARNING
    if has_level or _is_routed(_logger.name):
        yield
        return
    _logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        _logger.setLevel(logging.NOTSET)


def be_quiet() -> None:
    """Silence this process. Every rank but the first does so, since it would say the same."""
    _logger.setLevel(logging.CRITICAL)
    _stderr.quiet = True


def traceback_if_asked() -> None:
    """Print the exception that is being handled, if SNUG_TRACEBACK asks for it."""
    if os.environ.get("SNUG_TRACEBACK") == "1":
        traceback.print_exc()


def restore_cursor() -> None:
    """Show the cursor, which a progress bar hides and a killed process cannot show again."""
    _stderr.show_cursor()


@contextmanager
def progress_bar(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a bar. A program that silences Snug's notices gets no bar either."""
    is_hidden = total == 0 or _logger.level > logging.INFO
    with Progress(
        description,
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=_stderr,
        redirect_stdout=False,
        disable=is_hidden,
    ) as progress:
        task = progress.add_task(description, total=total)
        yield lambda amount: progress.advance(task, amount)
