"""Following each constrained request through its grammar, on threads that the engine never has to wait for."""

import time
from collections.abc import Callable, Collection
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import NamedTuple

from llguidance import LLMatcher, LLTokenizer

from snugllm.spec.messages import Job, Update
from snugllm.text.grammar import compile_grammar, explain

_PATIENCE = 0.001  # seconds that a step may wait for masks, even if that leaves the device idle
_GLANCE = 0.0002
_THREADS = 4


class Mask(NamedTuple):
    matcher: LLMatcher
    bits: bytes  # one for each token that may come next

    @property
    def error(self) -> str | None:
        return f"Snug could not follow the format: {explain(self.matcher)}" if self.matcher.is_error() else None


class Guides:
    def __init__(self) -> None:
        self.tokenizer: LLTokenizer | None = None  # The front supplies it before the first grammar.
        self._grammars: dict[int, str] = {}  # of requests that have not run yet, whose matchers would take memory
        self._masks: dict[int, Future[Mask]] = {}
        # Compiling can take a second, which must not hold up masks.
        self._compilers, self._maskers = ThreadPoolExecutor(_THREADS), ThreadPoolExecutor(_THREADS)

    def add(self, job: Job) -> None:
        if job.grammar:
            self._grammars[job.request_id] = job.grammar

    def begin(self, request_id: int) -> None:
        if grammar := self._grammars.pop(request_id, None):
            self._masks[request_id] = self._compilers.submit(self._first_mask, grammar)

    def advance(self, update: Update) -> None:
        if update.finish_reason:
            self.drop(update.request_id)
        elif mask := self._masks.get(update.request_id):
            self._masks[update.request_id] = self._maskers.submit(_next_mask, mask.result().matcher, update.token)

    def drop(self, request_id: int) -> None:
        self._grammars.pop(request_id, None)
        if mask := self._masks.pop(request_id, None):
            mask.cancel()

    def clear(self) -> None:
        self._grammars.clear()
        self._masks.clear()

    def late(self) -> set[int]:
        """Requests whose next mask is not ready."""
        return {request_id for request_id, mask in self._masks.items() if not mask.done()}

    def collect(self, requests: Collection[int], device_is_busy: Callable[[], bool]) -> dict[int, Mask]:
        """The masks that are ready in time. Waiting costs nothing while the device has work."""
        masks = {request_id: self._masks[request_id] for request_id in requests if request_id in self._masks}
        deadline, waiting = time.monotonic() + _PATIENCE, set(masks.values())
        while waiting and (time.monotonic() < deadline or device_is_busy()):
            waiting = wait(waiting, _GLANCE).not_done
        return {request_id: mask.result() for request_id, mask in masks.items() if mask.done()}

    def linger(self, late: Collection[int]) -> None:
        """For an engine with nothing else to do. It returns soon, since a new request may arrive."""
        wait([self._masks[request_id] for request_id in late], 5 * _PATIENCE, FIRST_COMPLETED)

    def _first_mask(self, grammar: str) -> Mask:
        assert self.tokenizer
        matcher = compile_grammar(self.tokenizer, grammar)
        return Mask(matcher, matcher.compute_bitmask())


def _next_mask(matcher: LLMatcher, token: int) -> Mask:
    matcher.consume_token(token)
    return Mask(matcher, matcher.compute_bitmask())
