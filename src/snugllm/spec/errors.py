"""A user can act on these errors. Each message gives the cause, the numbers and the fix."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager


class SnugError(Exception):
    """The message of this failure is all that the user needs."""

    exit_status = 1


class BadInputError(SnugError, ValueError):
    """Snug cannot accept a model, an option or a request."""

    exit_status = 2


class TooLongError(BadInputError):
    """A prompt leaves no room in the context for an answer."""

    @classmethod
    def of(cls, tokens: int, context: int, *, is_estimate: bool = False) -> "TooLongError":
        """Agents compact when they read these words: Claude Code the first sentence, and others the second."""
        estimate = ", by estimate" if is_estimate else ""
        return cls(
            f"The prompt is too long: {tokens} tokens > {context - 1} maximum{estimate}. This model's maximum "
            f"context length is {context} tokens with the answer. Shorten the prompt, or raise --max-model-len."
        )


class DoesNotFitError(SnugError):
    """The model, with these options, is too large for the machine."""


class EngineDeadError(SnugError):
    """The engine has stopped and takes no more requests."""


class OverloadedError(SnugError):
    """The server holds all that it may. The same request may succeed later."""


class NotFiniteError(SnugError):
    """The model computed NaN or infinity for one request. The others go on."""


class OffPlanError(SnugError):
    """The runtime was asked for a launch or an allocation that the plan lacks."""

    def __init__(self, what: str) -> None:
        super().__init__(f"{what}. This is a bug in Snug; please report it with the output of `snug plan`.")


@contextmanager
def as_bad_input(what: str, *caught: type[Exception]) -> Iterator[None]:
    """Report a library's exception as `what`, followed by the library's reason."""
    try:
        yield
    except SnugError:
        raise
    except caught as error:
        raise BadInputError(f"{what}: {error}") from error


def describe(error: Exception) -> str:
    """Return one message for any failure, since users never get a traceback unasked."""
    if isinstance(error, SnugError):
        return str(error)
    return f"Snug failed unexpectedly with {type(error).__name__}: {error}\nSet SNUG_TRACEBACK=1 to see where."


def obituary(process: str, status: int) -> str:
    """Say how a process ended."""
    if status == -signal.SIGKILL:
        return f"{process} was killed. If nobody did that, the machine ran out of RAM."
    if status < 0:
        return f"{process} died of a signal: {signal.strsignal(-status)}."
    return f"{process} ended with status {status}."
