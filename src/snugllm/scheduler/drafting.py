"""This chooses each step's number of drafts: the one that is expected to give the most tokens a second."""

import statistics
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from snugllm.spec.limits import Limits
from snugllm.spec.step import Span, padded_sizes

_HOPED_RATE = 0.7  # With no evidence, a first draft is taken to be accepted this often.
_MOST_EVIDENCE = 4  # A step counts as at most this many rows, so that no batch silences later ones for long.
_FADING = 0.94  # of the evidence, for each row that adds to it
_IDLE_FADING = 0.99  # and in a step without drafts. So drafts are tried again, for about 1% of the time.

_HOPED_COST = 0.05  # A draft whose cost is not known is taken to add at least this share of a step.
_LEAST_GAIN = 1.03  # Hope alone can account for less.
_TIMES_KEPT = 5
_STALE_STEPS = 2048  # A cost that is older is measured again, since a disturbance may have raised it.
_SHORT_CONTEXT = 2047  # Up to here, the contexts add little to a step's cost. Beyond, each doubling has its own costs.


class Decodes(NamedTuple):
    """Besides its drafts, a step's cost depends on these."""

    rows: int
    context: int  # the mean, in tokens

    @classmethod
    def of(cls, spans: Sequence[Span]) -> "Decodes":
        return cls(len(spans), sum(span.start for span in spans) // len(spans))


class _Acceptance:
    """It follows how often each draft of a row is accepted, given that those before it were."""

    def __init__(self, drafts: int) -> None:
        self._tried = [0.0] * drafts
        self._accepted = [0.0] * drafts

    def record(self, drafts: int, accepted: Sequence[int]) -> None:
        """Take the count of accepted drafts in each row of a step. A draft that was not found counts as rejected."""
        evidence = min(len(accepted), _MOST_EVIDENCE)
        fading = _FADING**evidence if drafts else _IDLE_FADING
        self._tried = [fading * count for count in self._tried]
        self._accepted = [fading * count for count in self._accepted]
        weight = evidence / len(accepted)
        reached = len(accepted)
        for position in range(drafts):
            passed = sum(count > position for count in accepted)
            self._tried[position] += weight * reached
            self._accepted[position] += weight * passed
            reached = passed

    def expected_tokens(self) -> list[float]:
        """Return a row's tokens for each number of drafts. With little evidence, a draft is like the one before it."""
        tokens = [1.0]
        chance = 1.0
        rate = _HOPED_RATE
        for tried, accepted in zip(self._tried, self._accepted, strict=True):
            rate = (accepted + rate) / (tried + 1)
            chance *= rate
            tokens.append(tokens[-1] + chance)
        return tokens


class _Cost:
    """It has the median time of the last steps in one bucket."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.measured_at = 0
        self._times: deque[float] = deque(maxlen=_TIMES_KEPT)

    def record(self, seconds: float, step: int) -> None:
        self._times.append(seconds)
        self.seconds = statistics.median_low(self._times)
        self.measured_at = step


class DraftPolicy:
    def __init__(self, limits: Limits) -> None:
        self._most_rows = limits.rows_by_drafts
        self._sizes = padded_sizes(limits.max_num_seqs)
        self._acceptance = _Acceptance(limits.drafts)
        self._costs: dict[tuple[int, int, int], _Cost] = {}  # by the classes of batch and context, and the drafts
        self._steps = 0

    def choose(self, decodes: Decodes) -> int:
        """Return the number of drafts for a step. The first of its class measures one with none."""
        plain = self._seconds(decodes, drafts=0)
        if plain is None:
            return 0
        tokens = self._acceptance.expected_tokens()
        seconds = {0: plain}
        counts = [count for count, most_rows in self._most_rows.items() if decodes.rows <= most_rows]
        for narrower, drafts in pairwise(counts):
            # A later draft is hoped to cost half as much as the earlier ones, since it shares more of their experts.
            each = max(_HOPED_COST * plain, (seconds[narrower] - plain) / max(2 * narrower, 1))
            seconds[drafts] = self._seconds(decodes, drafts) or seconds[narrower] + each * (drafts - narrower)
        gains = {drafts: tokens[drafts] * plain / seconds[drafts] for drafts in seconds}
        best = max(gains, key=gains.__getitem__)
        return best if gains[best] >= _LEAST_GAIN else 0

    def record(self, decodes: Decodes, drafts: int, accepted: Sequence[int], seconds: float) -> None:
        """Learn from a step, given how many drafts each row accepted."""
        self._steps += 1
        self._acceptance.record(drafts, accepted)
        key = self._key(decodes, drafts)
        if self._seconds(decodes, drafts) is None:
            self._costs[key] = _Cost()
        self._costs[key].record(seconds, self._steps)

    def _seconds(self, decodes: Decodes, drafts: int) -> float | None:
        cost = self._costs.get(self._key(decodes, drafts))
        if cost is None or self._steps - cost.measured_at > _STALE_STEPS:
            return None
        return cost.seconds

    def _key(self, decodes: Decodes, drafts: int) -> tuple[int, int, int]:
        return bisect_left(self._sizes, decodes.rows), max(decodes.context, _SHORT_CONTEXT).bit_length(), drafts
