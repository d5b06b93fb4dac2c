"""Reading the device's rows of log-probabilities."""

from itertools import accumulate

import numpy as np

from snugllm.spec.sampling import TokenScore
from snugllm.spec.step import Step


def read_scores(step: Step, rows: np.ndarray, vocab_size: int) -> dict[int, list[TokenScore]]:
    """By request: the scores of the prompt tokens that its span leads to, and then of the token that it sampled."""
    scores = {}
    for span, end in zip(step.spans, accumulate(len(span.tokens) for span in step.spans), strict=True):
        first, sampling = end - len(span.tokens), span.sampling
        wanted = [(row, sampling.prompt_logprobs or 0) for row in range(first, first + len(span.following))]
        if span.samples and sampling.logprobs is not None:
            wanted.append((end - 1, sampling.logprobs))
        if wanted:
            scores[span.request_id] = [_score(rows[row], min(count, vocab_size)) for row, count in wanted]
    return scores


def _score(row: np.ndarray, count: int) -> TokenScore:
    (logprob, *likeliest), (rank, *tokens) = row.reshape(2, -1)[:, : 1 + count].tolist()
    return TokenScore(logprob, int(rank), dict(zip(map(int, tokens), likeliest, strict=True)))
