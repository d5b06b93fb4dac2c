"""This module reads what the device wrote of a step: each span's tokens, and any log-probabilities."""

from collections.abc import Sequence

import numpy as np

from snugllm.kernels.rows.accept import OUTCOME_HEADER
from snugllm.spec.sampling import TokenScore
from snugllm.spec.step import Step, StepResult


def read_result(step: Step, outcomes: np.ndarray, scores: np.ndarray | None, vocab_size: int) -> StepResult:
    """Read the rows that `AcceptRows` and `Score` wrote."""
    rows = outcomes.tolist()
    tokens = [row[OUTCOME_HEADER : OUTCOME_HEADER + row[0]] for row in rows]
    return StepResult(
        tokens=tokens,
        scores={} if scores is None else _read_scores(step, tokens, scores, vocab_size),
        drafted=[row[1] for row in rows],
    )


def _read_scores(
    step: Step, tokens: Sequence[Sequence[int]], rows: np.ndarray, vocab_size: int
) -> dict[int, list[TokenScore]]:
    """Return the scores of each request that wants any. `rows` has a row for each of the step's tokens.

    A request gets those of the prompt tokens that its span leads to, and then those of its own tokens.
    """
    by_request = {}
    start = 0
    for span, own in zip(step.spans, tokens, strict=True):
        end = start + len(span.tokens)
        sampling = span.sampling
        scores = []
        for row in range(start, start + len(span.following)):
            scores.append(_read_row(rows[row], count=min(sampling.prompt_logprobs or 0, vocab_size)))
        if span.samples and sampling.logprobs is not None:
            scores += [_read_row(row, count=min(sampling.logprobs, vocab_size)) for row in rows[end - 1 :][: len(own)]]
        if scores:
            by_request[span.request_id] = scores
        start = end + step.drafts
    return by_request


def _read_row(row: np.ndarray, count: int) -> TokenScore:
    """Read the target's score, with this many of the likeliest tokens. `SCORE_WIDTH` describes a row."""
    first_half, second_half = row.reshape(2, -1)[:, : 1 + count].tolist()
    likeliest = {int(token): logprob for token, logprob in zip(second_half[1:], first_half[1:], strict=True)}
    return TokenScore(logprob=first_half[0], rank=int(second_half[0]), likeliest=likeliest)
