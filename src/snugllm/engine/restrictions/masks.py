"""The engine asks here which spans have restrictions, and for their masks. A set of tokens is an integer's bits."""

import copy
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

from llguidance import LLTokenizer
from msgspec.structs import replace

from snugllm.engine.grammars.masks import GetTokenizer
from snugllm.engine.restrictions.thinking import ReasoningTracker
from snugllm.spec.messages import Job, Update
from snugllm.spec.restrictions import Restrictions
from snugllm.spec.step import Span, Step

NO_TOKEN_LEFT = "allowed_token_ids and bad_words leave no token with which the answer may go on. Allow more."
_EVERY_TOKEN = -1  # All of its bits are set.


class RestrictedAnswers:
    """A span has a mask only where a restriction may bind. Elsewhere, it runs as if its job had none."""

    def __init__(self, get_tokenizer: GetTokenizer) -> None:
        self._get_tokenizer = get_tokenizer
        self._answers: dict[int, _RestrictedAnswer] = {}

    def add(self, job: Job) -> None:
        if job.restrictions:
            tokenizer = self._get_tokenizer() if job.restrictions.thinking else None
            self._answers[job.request_id] = _RestrictedAnswer(job, job.restrictions, tokenizer)

    def advance(self, update: Update) -> None:
        if update.finish_reason:
            self.drop(update.request_id)
        elif update.request_id in self._answers:
            self._answers[update.request_id].tokens.append(update.token)

    def drop(self, request_id: int) -> None:
        self._answers.pop(request_id, None)

    def clear(self) -> None:
        self._answers.clear()

    def mark(self, step: Step) -> Step:
        """Return the step, in which the spans that need a mask say so. The step before it may be in flight."""
        if not self._answers:
            return step
        return replace(step, spans=[self._marked(span, step.drafts) for span in step.spans])

    def masks(
        self, requests: Collection[int], drafts: Mapping[int, Sequence[int]], of_grammars: Mapping[int, Sequence[bytes]]
    ) -> dict[int, list[bytes]]:
        """Return the masks of those `requests` that have restrictions, unless their grammar's mask is late.

        The step before theirs must be complete. A request's first mask is empty if it would allow no token.
        """
        masks = {}
        for request_id in requests:
            answer = self._answers.get(request_id)
            if answer and (request_id in of_grammars or not answer.has_grammar):
                masks[request_id] = answer.masks(drafts.get(request_id, ()), of_grammars.get(request_id))
        return masks

    def _marked(self, span: Span, drafts: int) -> Span:
        answer = self._answers.get(span.request_id)
        if answer and span.samples and answer.needs_mask(first=span.end, last=span.end + span.slack + drafts):
            return replace(span, sampling=replace(span.sampling, masked=True))
        return span


class _RestrictedAnswer:
    def __init__(self, job: Job, restrictions: Restrictions, tokenizer: LLTokenizer | None) -> None:
        self.tokens: list[int] = []
        self.has_grammar = bool(job.grammar)
        self._start = len(job.prompt)
        self._restrictions = restrictions
        self._ending_lengths = {len(ending) for ending in restrictions.banned_after}
        self._reasoning = None
        if restrictions.thinking:
            assert tokenizer
            self._reasoning = ReasoningTracker(restrictions.thinking, tokenizer)

    def needs_mask(self, *, first: int, last: int) -> bool:
        """Say whether a restriction may bind a token between these positions, whatever the tokens in flight are."""
        if self._restrictions.is_always_masked or first - self._start < self._restrictions.min_tokens:
            return True
        if self._reasoning is None:
            return False
        self._reasoning.read(self.tokens)
        return self._reasoning.may_be_due(unseen=last - self._start - len(self.tokens))

    def masks(self, drafts: Sequence[int], of_grammar: Sequence[bytes] | None) -> list[bytes]:
        """Return the next token's mask, and those after the drafts, as far as each allows a token."""
        grammar_masks: Sequence[bytes | None] = of_grammar or [None] * (1 + len(drafts))
        masks = [self._mask(grammar_masks[0], self._reasoning)]
        length = len(self.tokens)
        reasoning = copy.copy(self._reasoning)
        for draft, grammar_mask in zip(drafts, grammar_masks[1:], strict=False):
            self.tokens.append(draft)
            mask = self._mask(grammar_mask, reasoning)
            if not mask:
                break
            masks.append(mask)
        del self.tokens[length:]
        return masks

    def _mask(self, of_grammar: bytes | None, reasoning: ReasoningTracker | None) -> bytes:
        """Return the next token's mask. A closing waits for the grammar, and a complete grammar beats `min_tokens`."""
        possible = _bits(of_grammar) if of_grammar else _EVERY_TOKEN
        allowed = possible & self._allowed & ~self._bad_word_ends()
        if len(self.tokens) < self._restrictions.min_tokens:
            allowed = allowed & self._allowed_at_first or allowed
        if reasoning:
            reasoning.read(self.tokens)
            allowed = possible & _bits_of(reasoning.due_tokens()) or allowed
        return allowed.to_bytes(len(self._restrictions.allowed), "little") if allowed else b""

    @cached_property
    def _allowed(self) -> int:
        return _bits(self._restrictions.allowed)

    @cached_property
    def _allowed_at_first(self) -> int:
        return _bits(self._restrictions.allowed_at_first)

    def _bad_word_ends(self) -> int:
        endings = [tuple(self.tokens[-length:]) for length in self._ending_lengths]
        return _bits_of({token for ending in endings for token in self._restrictions.banned_after.get(ending, ())})


def _bits(mask: bytes) -> int:
    return int.from_bytes(mask, "little")


def _bits_of(tokens: Collection[int]) -> int:
    """The bits are set in place, since adding up integers would copy a whole mask for each token."""
    mask = bytearray(max(tokens, default=0) // 8 + 1)
    for token in tokens:
        mask[token // 8] |= 1 << token % 8
    return int.from_bytes(mask, "little")
