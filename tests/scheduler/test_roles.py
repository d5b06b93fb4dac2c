"""The schedulers of a prefill and a decode node, with pretend devices and a pretend wire."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from snugllm.scheduler.roles import DecodeScheduler, PrefillScheduler
from snugllm.spec.handover import Source
from snugllm.spec.limits import Limits
from snugllm.spec.messages import Job
from snugllm.spec.step import PAGE_SIZE
from tests.support.simulation import Simulation, answer_alone, random_job


class Pair:
    """Each pull ends at a time of its own, and writes rubbish if it fails."""

    def __init__(self, limits, is_due=lambda: True, fails=lambda: False, is_late=lambda: False):
        self.prefill, self.decode = (Simulation(limits, is_late, kind) for kind in (PrefillScheduler, DecodeScheduler))
        self.is_due, self.fails = is_due, fails
        self.jobs, self.leases, self.pulls, self.pages_read = {}, set(), [], 0
        self.prefill.is_waiting, self.decode.is_waiting = lambda: self.leases, self._open_pulls

    def add(self, job):
        self.jobs[job.request_id] = job
        self.prefill.scheduler.add(replace(job, max_tokens=1, lease=str(job.request_id)))

    def abort(self, request_id):
        for node in (self.prefill, self.decode):
            node.scheduler.abort(request_id)
        self.decode.finished.setdefault(request_id, "abort")
        self._release(request_id)

    def tick(self):
        self.prefill.tick()
        for kept in self.prefill.scheduler.take_kept():
            self.leases.add(kept.request_id)
            if kept.request_id in self.decode.finished:
                self._release(kept.request_id)
            else:
                self.decode.scheduler.add(replace(self.jobs[kept.request_id], source=Source(0, [], kept.pages)))
        self.decode.tick()
        for pull in [pull for pull in self._open_pulls() if self.is_due()]:
            self._finish(pull)

    def run(self, *jobs):
        for job in jobs:
            self.add(job)
        while not (self.prefill.scheduler.idle and self.decode.scheduler.idle):
            self.tick()
        self.prefill.run()
        self.decode.run()

    def _open_pulls(self):
        self.pulls += self.decode.scheduler.take_pulls()
        return self.pulls

    def _finish(self, pull):
        intact = pull.request_id in self.leases and not self.fails()
        for theirs, ours in zip(pull.source.pages, pull.pages, strict=True):
            self.pages_read += 1
            for offset in range(PAGE_SIZE):
                self.decode.device.cache[ours, offset] = (
                    self.prefill.device.cache.get((theirs, offset)) if intact else -7
                )
        self.pulls.remove(pull)
        self._release(pull.request_id)
        self.decode.scheduler.settle(pull.request_id, intact=intact)

    def _release(self, request_id):
        if request_id in self.leases:
            self.leases.remove(request_id)
            self.prefill.scheduler.release(str(request_id))


@settings(max_examples=250, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 2**32),
    pages=st.integers(1, 14),
    seqs=st.integers(1, 8),
    spare_budget=st.integers(0, 60),
    headroom=st.sampled_from([1, 512]),  # With little, requests are preempted, in their pulls too.
    fault_rate=st.sampled_from([0, 0.05, 0.3]),
    one_client=st.booleans(),  # Several take turns, and are preempted for that.
)
def test_random_traffic(seed, pages, seqs, spare_budget, headroom, fault_rate, one_client):
    rng = random.Random(seed)
    context = rng.randint(2, min(pages * PAGE_SIZE, 90))

    def is_unlucky():
        return rng.random() < fault_rate

    limits = Limits(context, seqs, seqs + spare_budget, pages * PAGE_SIZE)
    pair = Pair(limits, is_due=lambda: rng.random() < 0.2, fails=is_unlucky, is_late=is_unlucky)
    pair.decode.scheduler.headroom = headroom
    while len(pair.jobs) < 20:
        if rng.random() < 0.5:
            job = random_job(rng, len(pair.jobs), context, list(pair.jobs.values()))
            pair.add(replace(job, client=0) if one_client else job)
        if pair.jobs and is_unlucky():
            pair.abort(rng.randrange(len(pair.jobs)))
        if is_unlucky():
            rng.choice([pair.prefill, pair.decode]).scheduler.pool.forget()
        pair.tick()
    pair.run()

    for request_id, job in pair.jobs.items():
        answer, expected = pair.decode.answers[request_id], answer_alone(job)
        assert answer == (expected[: len(answer)] if pair.decode.finished[request_id] == "abort" else expected)
    counters = pair.decode.scheduler.counters
    if not fault_rate:
        assert counters.prompt_tokens - counters.cached_tokens - counters.pulled_tokens == len(pair.jobs)
    if headroom > context and one_client:
        assert counters.preemptions == 0


def test_only_what_the_prefix_cache_lacks_is_pulled_even_by_requests_that_come_together():
    pair = Pair(Limits(128, 4, 512, 1024))
    pair.run(*(Job(i, [7] * 48 + [i] * 5, 3) for i in range(3)))
    assert pair.pages_read == 3 + 3
    pair.run(Job(3, [7] * 49, 3))
    assert pair.pages_read == 3 + 3


def test_a_stalled_pull_holds_up_only_its_own_prompt_and_keeps_its_pages_when_aborted():
    pair = Pair(Limits(64, 3, 64, 256), is_due=lambda: False)
    pair.add(Job(1, [2] * 40, 5))
    pair.add(Job(2, [2] * 40, 5))
    for tick in range(16):
        if tick == 4:
            pair.decode.scheduler.add(other := Job(0, [1], 10))
        pair.tick()
    assert pair.decode.answers == {0: answer_alone(other)}
    pair.abort(1)
    assert pair.decode.scheduler.load.held_pages == 3
    pair.is_due = lambda: True
    pair.run()
