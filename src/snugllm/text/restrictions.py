"""A request's `min_tokens`, `allowed_token_ids`, `bad_words` and thinking budget become a job's restrictions."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from snugllm.spec.errors import BadInputError
from snugllm.spec.restrictions import Restrictions, ThinkingBudget
from snugllm.spec.sampling import SamplingParams
from snugllm.spec.sizes import round_up
from snugllm.text.dialects.elements import ElementSyntax
from snugllm.text.dialects.form import AnswerForm, ChannelForm, TagForm, XtmlForm
from snugllm.text.dialects.harmony import ANALYSIS, CHANNEL, COMMENTARY, END, FINAL, MESSAGE, ROLE, START
from snugllm.text.dialects.xtml import RESPONSE, THINK, XTML
from snugllm.text.tokenizer import Tokenizer

_NO_TEXT = b"\xff"  # UTF-8 never has this byte.


def spell_bad_words(words: Sequence[str], tokenizer: Tokenizer) -> Iterator[list[int]]:
    """Give each word's tokens. As in vLLM, it is also spelt after a space, if that takes as many tokens."""
    for word in words:
        bare = tokenizer.encode(word.lstrip(), add_special_tokens=False)
        spaced = tokenizer.encode(" " + word.lstrip(), add_special_tokens=False)
        if bare:
            yield bare
        if bare and len(spaced) == len(bare):
            yield spaced


def restrictions_of(
    params: SamplingParams,
    *,
    vocab_size: int,
    stops: Collection[int],
    bad_words: Sequence[Sequence[int]],
    thinking: ThinkingBudget | None,
) -> Restrictions | None:
    """Return None for a request that has none. All token ids must have been checked."""
    is_always_masked = bool(params.allowed_token_ids or bad_words)
    if not (is_always_masked or params.min_tokens or thinking):
        return None
    allowed = np.zeros(round_up(vocab_size, 32), dtype=np.bool_)  # The sampler reads whole words.
    if params.allowed_token_ids:
        allowed[list(params.allowed_token_ids)] = True
    else:
        allowed[:vocab_size] = True
    banned_after = defaultdict(list)
    for *before, last in bad_words:
        banned_after[tuple(before)].append(last)
    allowed[banned_after.pop((), [])] = False
    allowed_at_first = allowed.copy()
    if params.min_tokens:
        allowed_at_first[list(stops)] = False
    if not allowed_at_first.any():
        raise BadInputError("allowed_token_ids, bad_words and min_tokens leave no token to begin with. Allow more.")
    return Restrictions(
        allowed=_as_mask(allowed),
        min_tokens=int(params.min_tokens or 0),
        allowed_at_first=_as_mask(allowed_at_first),
        banned_after=dict(banned_after),
        is_always_masked=is_always_masked,
        thinking=thinking,
    )


def thinking_budget(tokens: int, form: AnswerForm, tokenizer: Tokenizer) -> ThinkingBudget | None:
    """Return None for an answer that has no reasoning to close."""
    speller = _Speller(form, tokenizer)
    if isinstance(form, ChannelForm):
        return None if form.in_final else _channel_budget(tokens, form, speller)
    if isinstance(form, XtmlForm):
        return None if form.opened == RESPONSE else _xtml_budget(tokens, form, speller)
    return _tag_budget(tokens, form, speller) if form.reasoning in ("open", "possible") else None


class _Speller:
    """As for the parser, a marker that has a token of its own counts only as that token."""

    def __init__(self, form: AnswerForm, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = {each: tokenizer.added_tokens[each] for each in form.markers if each in tokenizer.added_tokens}
        self.spellings = {token: _NO_TEXT + marker.encode() for marker, token in self._added.items()}

    def spell(self, *parts: str) -> bytes:
        return b"".join(self.spellings[self._added[part]] if part in self._added else part.encode() for part in parts)

    def encode(self, *parts: str) -> list[int]:
        return self._tokenizer.encode("".join(parts), add_special_tokens=False)


def _tag_budget(tokens: int, form: TagForm, speller: _Speller) -> ThinkingBudget:
    """A call ends the reasoning too, so that no closer is written into its arguments."""
    opener = speller.spell(form.thoughts.opener)
    call_openers: tuple[str, ...] = ()
    if form.syntax:
        call_openers = form.syntax.markers if isinstance(form.syntax, ElementSyntax) else form.syntax.openers
    return ThinkingBudget(
        tokens=tokens,
        spellings=speller.spellings,
        lead=opener if form.reasoning == "open" else b"",
        opener=opener,
        closers=[speller.spell(marker) for marker in (form.thoughts.closer, *call_openers)],
        closings=[speller.encode(form.thoughts.closer)],
    )


def _channel_budget(tokens: int, form: ChannelForm, speller: _Speller) -> ThinkingBudget:
    """The closing begins the next message, on a channel that is not for reasoning."""
    header = (END, START, ROLE, CHANNEL)
    closings = [speller.encode(*header, FINAL, MESSAGE)]
    if form.tools.allowed:
        closings.append(speller.encode(*header, COMMENTARY))
    return ThinkingBudget(
        tokens=tokens,
        spellings=speller.spellings,
        lead=speller.spell(START, ROLE),
        opener=speller.spell(START, ROLE, CHANNEL, ANALYSIS, MESSAGE),
        closers=[speller.spell(END)],
        closings=closings,
        last_opener=speller.spell(CHANNEL, FINAL),
    )


def _xtml_budget(tokens: int, form: XtmlForm, speller: _Speller) -> ThinkingBudget:
    """The start of any tag ends the count, so that no closing is written into one."""
    opener = speller.spell(*XTML.parts(XTML.opening(THINK)))
    return ThinkingBudget(
        tokens=tokens,
        spellings=speller.spellings,
        lead=opener if form.opened == THINK else b"",
        opener=opener,
        closers=[speller.spell(XTML.start), speller.spell(XTML.end)],
        closings=[speller.encode(XTML.closing(THINK), XTML.opening(RESPONSE))],
    )


def _as_mask(allowed: NDArray[np.bool_]) -> bytes:
    return np.packbits(allowed, bitorder="little").tobytes()
