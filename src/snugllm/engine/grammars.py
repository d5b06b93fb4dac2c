"""Following each constrained request through its grammar, on threads that the engine never has to wait for."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Collection
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

from llguidance import LLMatcher, LLTokenizer

from snugllm.spec.messages import Job, Update
from snugllm.spec.sampling import MOST_CHOICES
from snugllm.text.grammar import compile_grammar, explain

_PATIENCE = 0.001  # seconds that a step may wait for masks, even if that leaves the device idle
_GLANCE = 0.0002
_THREADS = 4
_TURN = 0.005  # seconds for which one grammar keeps a thread, if it has more masks to make
_SLOW_MASK = 0.01  # seconds of processor time
_LARGE_GRAMMAR = 2**15  # characters, which take some 10 ms to compile


class Mask(NamedTuple):
    matcher: LLMatcher
    bits: bytes  # one for each token that may come next

    @property
    def error(self) -> str | None:
        return f"Snug could not follow the format: {explain(self.matcher)}" if self.matcher.is_error() else None


class _Pools:
    """Each kind of work has threads of its own, so that none waits behind a slower kind."""

    def __init__(self) -> None:
        self.masks = ThreadPoolExecutor(_THREADS)
        self.slow_masks = ThreadPoolExecutor(_THREADS // 2)
        self.compiling = ThreadPoolExecutor(_THREADS)
        self.large_compiling = ThreadPoolExecutor(1)


class _Lane:
    """Makes one grammar's masks, one at a time, on whichever of the pools suits it.

    Copies of a matcher share a lock, for which `consume_token` would wait while it holds the interpreter's.
    One at a time also means that grammars take equal turns, however many jobs each has.
    """

    def __init__(self, pool: ThreadPoolExecutor) -> None:
        self.pool = pool
        self._lock = threading.Lock()
        self._tasks: deque[tuple[Future[Mask], Callable[[], Mask]]] = deque()
        self._has_turn = False  # It is on a thread, or in a queue for one.

    def submit(self, work: Callable[[], Mask]) -> Future[Mask]:
        future: Future[Mask] = Future()
        with self._lock:
            self._tasks.append((future, work))
            if not self._has_turn:
                self._has_turn = True
                self.pool.submit(self._take_turn)
        return future

    def _take_turn(self) -> None:
        pool = self.pool
        deadline = time.monotonic() + _TURN
        while True:
            with self._lock:
                if not self._tasks:
                    self._has_turn = False
                    return
                if self.pool is not pool or time.monotonic() > deadline:
                    self.pool.submit(self._take_turn)
                    return
                future, work = self._tasks.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except BaseException as error:  # The engine raises it when it asks for the mask.
                    future.set_exception(error)


@dataclass
class _Progress:
    """How far one job has come."""

    tokens: list[int] = field(default_factory=list)
    start: Mask | None = None  # what its matcher is a copy of
    matcher: LLMatcher | None = None


class _SharedGrammar:
    """A grammar that is compiled once, for jobs that each get a copy of its matcher. The copies share one lexer."""

    def __init__(self, grammar: str, pools: _Pools) -> None:
        self.jobs = 0
        self._grammar = grammar
        self._pools = pools
        self._compilers = pools.large_compiling if len(grammar) > _LARGE_GRAMMAR else pools.compiling
        self._lane = _Lane(self._compilers)
        self._start: Mask | None = None

    def mask(self, tokenizer: LLTokenizer, progress: _Progress) -> Future[Mask]:
        """Make the mask that follows a job's last token."""
        return self._lane.submit(partial(self._make_mask, tokenizer, progress))

    def forget_matcher(self) -> None:
        self._start = None
        self._lane.pool = self._compilers

    def _make_mask(self, tokenizer: LLTokenizer, progress: _Progress) -> Mask:
        start = self._start
        if start is None:
            matcher = compile_grammar(tokenizer, self._grammar)
            start = self._start = Mask(matcher, matcher.compute_bitmask())
        began = time.thread_time()
        if progress.matcher is None or progress.start is not start:
            progress.start = start
            progress.matcher = start.matcher.deep_copy()
            for token in progress.tokens[:-1]:
                progress.matcher.consume_token(token)
        mask = (
            _next_mask(progress.matcher, progress.tokens[-1]) if progress.tokens else Mask(progress.matcher, start.bits)
        )
        is_slow = time.thread_time() - began > _SLOW_MASK
        self._lane.pool = self._pools.slow_masks if is_slow else self._pools.masks
        if mask.error:  # One job may have spoilt the lexer, so the others catch up on a new one.
            self.forget_matcher()
        return mask


class Grammars:
    """A grammar is compiled when one of its jobs begins, and stays so only while any is under way."""

    def __init__(self) -> None:
        self.tokenizer: LLTokenizer | None = None  # The front supplies it before the first grammar.
        self._pools = _Pools()
        self._by_text: WeakValueDictionary[str, _SharedGrammar] = WeakValueDictionary()
        self._grammars: dict[int, _SharedGrammar] = {}
        self._under_way: Counter[_SharedGrammar] = Counter()
        self._progress: dict[int, _Progress] = {}
        self._masks: dict[int, Future[Mask]] = {}

    def add(self, job: Job) -> None:
        if not job.grammar:
            return
        shared = self._by_text.get(job.grammar)
        # A lexer grows as it is used, and its masks have one thread. So it serves only as many jobs as one request has.
        if shared is None or shared.jobs == MOST_CHOICES:
            shared = self._by_text[job.grammar] = _SharedGrammar(job.grammar, self._pools)
        shared.jobs += 1
        self._grammars[job.request_id] = shared

    def begin(self, request_id: int) -> None:
        if request_id in self._grammars and request_id not in self._progress:
            self._under_way[self._grammars[request_id]] += 1
            self._progress[request_id] = _Progress()
            self._ask_for_mask(request_id)

    def advance(self, update: Update) -> None:
        if update.finish_reason:
            self.drop(update.request_id)
        elif update.request_id in self._progress:
            self._progress[update.request_id].tokens.append(update.token)
            self._ask_for_mask(update.request_id)

    def drop(self, request_id: int) -> None:
        """Forget a request. Work for it that has not begun never will."""
        shared = self._grammars.pop(request_id, None)
        if shared is None or self._progress.pop(request_id, None) is None:
            return
        self._masks.pop(request_id).cancel()
        self._under_way[shared] -= 1
        if not self._under_way[shared]:
            del self._under_way[shared]
            shared.forget_matcher()

    def clear(self) -> None:
        for mask in self._masks.values():
            mask.cancel()
        for table in (self._by_text, self._grammars, self._under_way, self._progress, self._masks):
            table.clear()

    def late(self) -> set[int]:
        """Return the requests whose next mask is not ready."""
        return {request_id for request_id, mask in self._masks.items() if not mask.done()}

    def collect(self, requests: Collection[int], device_is_busy: Callable[[], bool]) -> dict[int, Mask]:
        """Return the masks that are ready in time. Waiting costs nothing while the device has work."""
        masks = {request_id: self._masks[request_id] for request_id in requests if request_id in self._masks}
        deadline = time.monotonic() + _PATIENCE
        waiting = set(masks.values())
        while waiting and (time.monotonic() < deadline or device_is_busy()):
            waiting = wait(waiting, _GLANCE).not_done
        return {request_id: mask.result() for request_id, mask in masks.items() if mask.done()}

    def linger(self, late: Collection[int]) -> None:
        """Wait for a mask, in an engine with nothing else to do. It returns soon, since a new request may arrive."""
        wait([self._masks[request_id] for request_id in late], 5 * _PATIENCE, FIRST_COMPLETED)

    def _ask_for_mask(self, request_id: int) -> None:
        assert self.tokenizer
        self._masks[request_id] = self._grammars[request_id].mask(self.tokenizer, self._progress[request_id])


def _next_mask(matcher: LLMatcher, token: int) -> Mask:
    matcher.consume_token(token)
    return Mask(matcher, matcher.compute_bitmask())
