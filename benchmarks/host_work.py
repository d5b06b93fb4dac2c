"""Time the host's work for a step of 64 decodes, at a short and at a long context.

    python -m benchmarks.host_work

The work is scheduling the step, staging it, encoding it for other ranks and taking its tokens. It needs no model and no
GPU. The exit status is 1 if the long context takes more than 1.3 times as long as the short one in any case.
"""

import statistics
import sys
import time
from typing import NamedTuple

import torch

from snugllm.engine.runner.staging import Staging
from snugllm.model.inputs import inputs_length
from snugllm.scheduler.scheduler import Scheduler
from snugllm.spec.commands import RunStep
from snugllm.spec.limits import Limits
from snugllm.spec.messages import Job, frame
from snugllm.spec.step import PAGE_SIZE, StepResult

DECODES = 64
SHORT = 256
LONG = 32_768
ROUNDS = 15  # of a page's worth of steps each, in which every request takes one new page
ANSWER = 512  # more tokens than the rounds take
MOST_RATIO = 1.3


class Traffic(NamedTuple):
    name: str
    is_shared: bool = False
    has_waiter: bool = False  # whether one more request shares a prefix, and waits for pages for its own tokens
    has_states: bool = False


CASES = [
    Traffic("Distinct prefixes"),
    Traffic("A shared prefix", is_shared=True),
    Traffic("A shared prefix, and a request that waits", is_shared=True, has_waiter=True),
    Traffic("The same, in a model with states", is_shared=True, has_waiter=True, has_states=True),
]


class Host:
    """Making one computes the prompts, so that every further step only decodes."""

    def __init__(self, traffic: Traffic, context: int) -> None:
        prefixes = 1 if traffic.is_shared else DECODES
        pool = prefixes * context + DECODES * ANSWER
        limits = Limits(
            max_model_len=pool if traffic.has_waiter else context + ANSWER,
            max_num_seqs=DECODES + 1,
            max_num_batched_tokens=DECODES * context,
            kv_cache_tokens=pool,
            has_states=traffic.has_states,
            snapshots=4 if traffic.has_states else 0,
        )
        self.message_bytes = 0
        self._scheduler = Scheduler(limits)
        self._staging = Staging(torch.zeros(inputs_length(limits), dtype=torch.int32), limits)
        for request_id in range(DECODES):
            self._scheduler.add(Job(request_id, prompt=[request_id % prefixes] * context, max_tokens=ANSWER))
        if traffic.has_waiter:
            self._scheduler.add(Job(DECODES, prompt=[0] * context + [1] * (pool - context - 1), max_tokens=1))
        for _ in range(2):
            self._step()
        assert self._scheduler.load.running == DECODES

    def time_round(self) -> float:
        """Return the processor's seconds for one step, as the mean of a round."""
        started = time.thread_time()
        for _ in range(PAGE_SIZE):
            self._step()
        return (time.thread_time() - started) / PAGE_SIZE

    def _step(self) -> None:
        step = self._scheduler.schedule()
        assert step
        self.message_bytes = len(frame(RunStep(step)))
        self._staging.write(step.spans, step.shape.exact_bucket)
        self._scheduler.complete(step, StepResult([[2 + span.request_id] for span in step.spans], scores={}))


def compare(traffic: Traffic) -> float:
    """Print both contexts' times and return their ratio. Their rounds take turns, so that noise falls on both."""
    short = Host(traffic, SHORT)
    long = Host(traffic, LONG)
    short_times = []
    long_times = []
    for _ in range(ROUNDS):
        short_times.append(short.time_round())
        long_times.append(long.time_round())
    short_seconds = statistics.median(short_times)
    long_seconds = statistics.median(long_times)
    ratio = long_seconds / short_seconds
    print(
        f"{traffic.name}: {1000 * short_seconds:.2f} ms and {short.message_bytes:,} bytes at {SHORT} tokens, "
        f"{1000 * long_seconds:.2f} ms and {long.message_bytes:,} bytes at {LONG:,}. The ratio is {ratio:.2f}."
    )
    return ratio


def main() -> None:
    ratios = [compare(traffic) for traffic in CASES]
    sys.exit(max(ratios) > MOST_RATIO)


if __name__ == "__main__":
    main()
