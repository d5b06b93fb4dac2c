"""This module turns the rows that `Score` wrote on the device into each request's log-probabilities."""

import numpy as np

from snugllm.spec.sampling import TokenScore
from snugllm.spec.step import Step


def read_scores(step: Step, rows: np.ndarray, vocab_size: int) -> dict[int, list[TokenScore]]:
    """Return the scores of each request that wants any. `rows` has a row for each of the step's tokens.

    A request gets those of the prompt tokens that its span leads to, and then that of the token that it sampled.
    """
    by_request = {}
    start = 0
    for span in step.spans:
        end = start + len(span.tokens)
        sampling = span.sampling
        scores = []
        for row in range(start, start + len(span.following)):
            scores.append(_read_row(rows[row], count=min(sampling.prompt_logprobs or 0, vocab_size)))
        if span.samples and sampling.logprobs is not None:
            scores.append(_read_row(rows[end - 1], count=min(sampling.logprobs, vocab_size)))
        if scores:
            by_request[span.request_id] = scores
        start = end
    return by_request


def _read_row(row: np.ndarray, count: int) -> TokenScore:
    """Read the target's score, with this many of the likeliest tokens. `SCORE_WIDTH` describes a row."""
    first_half, second_half = row.reshape(2, -1)[:, : 1 + count].tolist()
    likeliest = {int(token): logprob for token, logprob in zip(second_half[1:], first_half[1:], strict=True)}
    return TokenScore(logprob=first_half[0], rank=int(second_half[0]), likeliest=likeliest)
