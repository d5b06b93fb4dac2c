"""A grammar is compiled once, and each of its jobs follows a copy of its matcher."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from llguidance import LLMatcher, LLTokenizer

from snugllm.engine.grammars.threads import SerialExecutor, ThreadPools
from snugllm.text.grammar import compile_grammar, explain

_SLOW_MASK = 0.01  # seconds of processor time
_LARGE_GRAMMAR = 2**15  # characters, which take some 10 ms to compile


class Mask(NamedTuple):
    matcher: LLMatcher
    bits: bytes  # one for each token that may come next

    def allows(self, token: int) -> bool:
        return bool(self.bits[token // 8] >> token % 8 & 1)

    @property
    def error(self) -> str | None:
        if self.matcher.is_error():
            return f"Snug could not follow the format: {explain(self.matcher)}"
        return None


@dataclass
class MatcherState:
    """One job has come this far through its grammar."""

    tokens: list[int] = field(default_factory=list)
    start: Mask | None = None  # what its matcher is a copy of
    matcher: LLMatcher | None = None
    consumed: int = 0  # tokens, by that matcher


class SharedGrammar:
    """This makes the masks of the jobs that have one grammar. Their matchers share one lexer."""

    def __init__(self, grammar: str, tokenizer: LLTokenizer, pools: ThreadPools) -> None:
        self.jobs = 0
        self._grammar = grammar
        self._tokenizer = tokenizer
        self._pools = pools
        self._compilers = pools.large_compiling if len(grammar) > _LARGE_GRAMMAR else pools.compiling
        self._executor = SerialExecutor(self._compilers)
        self._start: Mask | None = None

    def mask(self, state: MatcherState) -> Future[Mask]:
        """Start to make the mask that follows a job's last token."""
        return self._executor.submit(partial(self._make_mask, state, len(state.tokens)))

    def masks_after(self, first: Future[Mask], drafts: Sequence[int]) -> Future[list[bytes]]:
        """Start to make the masks that follow each draft, as far as the grammar allows the drafts."""
        return self._executor.submit(partial(self._make_masks_after, first, drafts))

    def forget_matcher(self) -> None:
        self._start = None
        self._executor.pool = self._compilers

    def _make_mask(self, state: MatcherState, length: int) -> Mask:
        start = self._start
        if start is None:
            matcher = compile_grammar(self._tokenizer, self._grammar)
            start = Mask(matcher, matcher.compute_bitmask())
            self._start = start
        began = time.thread_time()
        if state.matcher is None or state.start is not start:
            state.start = start
            state.matcher = start.matcher.deep_copy()
            state.consumed = 0
        unconsumed = state.tokens[state.consumed : length]
        state.consumed = length
        for token in unconsumed[:-1]:
            state.matcher.consume_token(token)
        mask = _next_mask(state.matcher, unconsumed[-1]) if unconsumed else Mask(state.matcher, start.bits)
        is_slow = time.thread_time() - began > _SLOW_MASK
        self._executor.pool = self._pools.slow_masks if is_slow else self._pools.masks
        if mask.error:  # One job may have spoilt the lexer, so the others catch up on a new one.
            self.forget_matcher()
        return mask

    def _make_masks_after(self, first: Future[Mask], drafts: Sequence[int]) -> list[bytes]:
        """A grammar whose masks are slow gets none, since they would come too late and hold up the next one."""
        if first.cancelled() or self._executor.pool is not self._pools.masks:
            return []
        mask = first.result()
        if not mask.allows(drafts[0]):
            return []
        mask = mask._replace(matcher=mask.matcher.deep_copy())
        masks = []
        for draft in drafts:
            if not mask.allows(draft):
                break
            mask = _next_mask(mask.matcher, draft)
            if mask.error:  # The job meets this too, if it takes the draft.
                self.forget_matcher()
                break
            masks.append(mask.bits)
        return masks


def _next_mask(matcher: LLMatcher, token: int) -> Mask:
    matcher.consume_token(token)
    return Mask(matcher, matcher.compute_bitmask())
