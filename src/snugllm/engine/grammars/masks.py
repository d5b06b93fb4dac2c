"""The engine asks here for each constrained request's next mask, and learns which masks are late."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

from llguidance import LLTokenizer

from snugllm.engine.grammars.matchers import Mask, MatcherState, SharedGrammar
from snugllm.engine.grammars.threads import ThreadPools
from snugllm.spec.messages import Job, Update
from snugllm.spec.sampling import MOST_CHOICES

_PATIENCE = 0.001  # seconds that a step may wait for masks, even if that leaves the device idle
_POLL = 0.0002  # seconds between looks at the device meanwhile

GetTokenizer: TypeAlias = Callable[[], LLTokenizer | None]
"""This is called at the first grammar, since making the tokeniser is slow. It gives None if the model can have none."""


class RowMasks(NamedTuple):
    bits: list[bytes]  # for a span's first sample, and for those after as many drafts as the grammar has followed
    error: str | None


class Grammars:
    """A grammar is compiled when one of its jobs begins, and stays so only while any is under way."""

    def __init__(self, get_tokenizer: GetTokenizer) -> None:
        self._get_tokenizer = get_tokenizer
        self._pools = ThreadPools()
        self._by_text: WeakValueDictionary[str, SharedGrammar] = WeakValueDictionary()
        self._grammars: dict[int, SharedGrammar] = {}
        self._under_way: Counter[SharedGrammar] = Counter()
        self._states: dict[int, MatcherState] = {}
        self._masks: dict[int, Future[Mask]] = {}

    @cached_property
    def tokenizer(self) -> LLTokenizer | None:
        return self._get_tokenizer()

    def add(self, job: Job) -> None:
        if not job.grammar:
            return
        assert self.tokenizer
        shared = self._by_text.get(job.grammar)
        # A lexer grows as it is used, and its masks have one thread. So it serves only as many jobs as one request has.
        if shared is None or shared.jobs == MOST_CHOICES:
            shared = SharedGrammar(job.grammar, self.tokenizer, self._pools)
            self._by_text[job.grammar] = shared
        shared.jobs += 1
        self._grammars[job.request_id] = shared

    def begin(self, request_id: int) -> None:
        if request_id in self._grammars and request_id not in self._states:
            self._under_way[self._grammars[request_id]] += 1
            self._states[request_id] = MatcherState()
            self._ask_for_mask(request_id)

    def advance(self, updates: Sequence[Update]) -> None:
        """Take one step's tokens, and start to make the mask that follows each request's last."""
        for update in updates:
            if update.finish_reason:
                self.drop(update.request_id)
            elif update.request_id in self._states:
                self._states[update.request_id].tokens.append(update.token)
        for request_id in dict.fromkeys(update.request_id for update in updates):
            if request_id in self._states:
                self._ask_for_mask(request_id)

    def drop(self, request_id: int) -> None:
        """Forget a request. Work for it that has not begun never will."""
        shared = self._grammars.pop(request_id, None)
        if shared is None or request_id not in self._states:
            return
        del self._states[request_id]
        self._masks.pop(request_id).cancel()
        self._under_way[shared] -= 1
        if not self._under_way[shared]:
            del self._under_way[shared]
            shared.forget_matcher()

    def clear(self) -> None:
        for mask in self._masks.values():
            mask.cancel()
        for table in (self._by_text, self._grammars, self._under_way, self._states, self._masks):
            table.clear()

    def late(self) -> set[int]:
        """Return the requests whose next mask is not ready."""
        return {request_id for request_id, mask in self._masks.items() if not mask.done()}

    def collect(
        self, requests: Collection[int], drafts: Mapping[int, Sequence[int]], device_is_busy: Callable[[], bool]
    ) -> dict[int, RowMasks]:
        """Return the masks that are ready in time. Waiting costs nothing while the device has work."""
        firsts = {request_id: self._masks[request_id] for request_id in requests if request_id in self._masks}
        others = {
            request_id: self._grammars[request_id].masks_after(first, drafts[request_id])
            for request_id, first in firsts.items()
            if drafts.get(request_id)
        }
        deadline = time.monotonic() + _PATIENCE
        waiting: set[Future[Any]] = {*firsts.values(), *others.values()}
        while waiting and (time.monotonic() < deadline or device_is_busy()):
            waiting = wait(waiting, timeout=_POLL).not_done
        after_drafts = {request_id: masks.result() for request_id, masks in others.items() if masks.done()}
        for masks in others.values():
            masks.cancel()
        ready = {request_id: first.result() for request_id, first in firsts.items() if first.done()}
        return {
            request_id: RowMasks([mask.bits, *after_drafts.get(request_id, ())], mask.error)
            for request_id, mask in ready.items()
        }

    def linger(self, late: Collection[int]) -> None:
        """Wait for a mask, in an engine with nothing else to do. It returns soon, since a new request may arrive."""
        masks = [self._masks[request_id] for request_id in late]
        wait(masks, timeout=5 * _PATIENCE, return_when=FIRST_COMPLETED)

    def _ask_for_mask(self, request_id: int) -> None:
        self._masks[request_id] = self._grammars[request_id].mask(self._states[request_id])
