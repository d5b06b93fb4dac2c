"""These tests run the engines of a prefill and a decode node, with pretend devices and a pretend wire."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from snugllm.scheduler.scheduler import DECODE_HEADROOM
from snugllm.spec.copies import InPages, InSlot
from snugllm.spec.handover import Release, RemotePrefix, Settle
from snugllm.spec.messages import Job, ResetPrefixCache
from snugllm.spec.step import PAGE_SIZE
from tests.support.simulation import Simulation, answer_alone, limits_of, random_job

RUBBISH = -7


class Pair:
    """This plays both nodes' servers. Each pull ends at a time of its own, and writes rubbish if it fails."""

    def __init__(self, limits, is_due=lambda: True, fails=lambda: False, headroom=DECODE_HEADROOM, **pace):
        self.prefill = Simulation(limits, **pace)
        self.decode = Simulation(limits, headroom=headroom, **pace)
        self.is_due = is_due
        self.fails = fails
        self.jobs = {}
        self.leases = {}  # each request's prefix
        self.pulls = self.decode.handed_over
        self.pages_read = 0
        self.prefill.is_waiting = lambda: self.leases
        self.decode.is_waiting = lambda: self.pulls

    def add(self, *jobs):
        for job in jobs:
            self.jobs[job.request_id] = job
            self.prefill.add(replace(job, max_tokens=1, lease=str(job.request_id)))

    def abort(self, request_id):
        self.prefill.abort(request_id)
        self.decode.abort(request_id)
        self._release(request_id)

    def reset(self, node):
        for request_id in node.reset():
            self.abort(request_id)

    def tick(self, times=1):
        for _ in range(times):
            self.prefill.tick()
            while self.prefill.handed_over:
                self._pass_on(self.prefill.handed_over.pop(0))
            self.decode.tick()
            for pull in list(self.pulls):
                self._require_unused(pull)
                if self.is_due():
                    self._finish(pull)

    def run(self, *jobs):
        self.add(*jobs)
        for _ in range(100_000):
            if self.prefill.scheduler.idle and self.decode.scheduler.idle:
                break
            self.tick()
        self.prefill.run()
        self.decode.run()
        for job in self.jobs.values():
            self.decode.assert_right(job)

    def _pass_on(self, leased):
        self.leases[leased.request_id] = leased.prefix
        if leased.request_id in self.decode.finished:
            self._release(leased.request_id)
        else:
            source = RemotePrefix(peer=0, memories=[], lease=leased.lease, prefix=leased.prefix)
            self.decode.add(replace(self.jobs[leased.request_id], source=source))

    def _require_unused(self, pull):
        """Assert that no step in flight touches what a pull writes beside it."""
        for step, tables in self.decode.device.in_flight:
            for copy in pull.copies:
                if isinstance(copy.target, InPages):
                    assert all(set(copy.target.indices).isdisjoint(pages) for pages in tables.values())
                else:
                    assert all(copy.target != InSlot(span.slot) for span in step.spans)

    def _finish(self, pull):
        intact = pull.request_id in self.leases and not self.fails()
        theirs = self.prefill.device
        ours = self.decode.device
        for copy in pull.copies:
            if isinstance(copy.target, InPages):
                for source, target in zip(copy.source.indices, copy.target.indices, strict=True):
                    ours.pages[target] = list(theirs.pages[source]) if intact else [RUBBISH] * PAGE_SIZE
                    self.pages_read += 1
            else:
                ours.states[copy.target] = theirs.states[copy.source] if intact else [RUBBISH]
        self.pulls.remove(pull)
        self._release(pull.request_id)
        self.decode.engine.submit(Settle(pull.request_id, intact=intact))

    def _release(self, request_id):
        if self.leases.pop(request_id, None):
            self.prefill.engine.submit(Release(str(request_id)))


@pytest.mark.parametrize("snapshots", [None, 0, 1, 20])
@settings(max_examples=75, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 2**32),
    pages=st.integers(1, 14),
    seqs=st.integers(1, 8),
    spare_budget=st.integers(0, 60),
    headroom=st.sampled_from([1, 512]),  # With little, requests are preempted, in their pulls too.
    fault_rate=st.sampled_from([0, 0.05, 0.3]),
    one_client=st.booleans(),  # Several take turns, and are preempted for that.
)
def test_random_traffic(snapshots, seed, pages, seqs, spare_budget, headroom, fault_rate, one_client):
    rng = random.Random(seed)
    context = rng.randint(2, min(pages * PAGE_SIZE, 90))

    def is_unlucky():
        return rng.random() < fault_rate

    pair = Pair(
        limits_of(context, seqs=seqs, budget=seqs + spare_budget, pages=pages, snapshots=snapshots),
        is_due=lambda: rng.random() < 0.2,
        fails=is_unlucky,
        headroom=headroom,
        is_late=is_unlucky,
        is_busy=lambda: rng.random() < 0.7,
    )
    while len(pair.jobs) < 20:
        if rng.random() < 0.5:
            job = random_job(rng, len(pair.jobs), context, list(pair.jobs.values()))
            pair.add(replace(job, client=0) if one_client else job)
        if pair.jobs and is_unlucky():
            pair.abort(rng.randrange(len(pair.jobs)))
        node = rng.choice([pair.prefill, pair.decode])
        if is_unlucky():
            node.engine.submit(ResetPrefixCache())
        if is_unlucky() and is_unlucky():
            pair.reset(node)
        pair.tick()
    pair.run()

    counters = pair.decode.counters
    computed = counters.prompt_tokens - counters.cached_tokens - counters.pulled_tokens
    if not fault_rate and snapshots is None:
        assert computed == len(pair.jobs)
    if not fault_rate and snapshots == len(pair.jobs):
        assert computed == sum((len(job.prompt) - 1) % PAGE_SIZE + 1 for job in pair.jobs.values())
    if headroom > context and one_client:
        assert counters.preemptions == 0


@pytest.mark.parametrize(("snapshots", "pages_read"), [(None, 3 + 3), (4, 3)])
def test_only_what_the_prefix_cache_lacks_is_pulled_even_by_requests_that_come_together(snapshots, pages_read):
    pair = Pair(limits_of(128, seqs=4, budget=512, pages=64, snapshots=snapshots))
    pair.run(*(Job(i, [7] * 48 + [i] * 5, 3) for i in range(3)))
    assert pair.pages_read == pages_read
    pair.run(Job(3, [7] * 49, 3))
    assert pair.pages_read == pages_read


def test_pulled_states_make_use_of_pages_that_lead_to_no_snapshot():
    pair = Pair(limits_of(128, seqs=4, budget=512, pages=64, snapshots=4))
    pair.run(Job(0, [7] * 48 + [1] * 20, 3))
    pair.run(Job(1, [7] * 48 + [2] * 20, 3))
    assert pair.pages_read == 4 + 1
    assert pair.decode.device.computed == 2 * (4 + 2)


def test_a_stalled_pull_holds_up_only_its_own_prompt_and_keeps_its_pages_when_aborted():
    pair = Pair(limits_of(64, seqs=3, budget=64, pages=16), is_due=lambda: False)
    other = Job(0, [1], 10)
    pair.add(Job(1, [2] * 40, 5), Job(2, [2] * 40, 5))
    pair.tick(4)
    pair.decode.add(other)
    pair.tick(12)
    assert pair.decode.answers == {0: answer_alone(other)}
    assert pair.decode.engine.idle
    pair.abort(1)
    assert pair.decode.scheduler.load.held_pages == 3
    pair.is_due = lambda: True
    pair.run()


def test_a_prompt_waits_for_another_clients_lease_to_free_a_snapshot():
    pair = Pair(limits_of(64, seqs=3, budget=128, pages=16, snapshots=1), is_due=lambda: False)
    pair.add(Job(0, [1] * 40, 1, client=0), Job(1, [2] * 40, 1, client=1))
    pair.tick(8)
    assert list(pair.leases) == [0]
    pair.is_due = lambda: True
    pair.run()
    assert pair.decode.counters.pulled_tokens == 2 * 32


def test_a_prompt_does_not_wait_for_its_own_clients_lease_and_is_computed_by_decode():
    pair = Pair(limits_of(64, seqs=3, budget=128, pages=16, snapshots=1), is_due=lambda: False)
    pair.add(Job(0, [1] * 40, 1), Job(1, [2] * 40, 1))
    pair.tick(8)
    assert [prefix.length for prefix in pair.leases.values()] == [32, 0]
    pair.is_due = lambda: True
    pair.run()
    assert pair.decode.device.computed == 8 + 40


@pytest.mark.parametrize("snapshots", [None, 2])
def test_a_reset_keeps_what_leases_hold_and_what_pulls_write(snapshots):
    pair = Pair(limits_of(64, seqs=2, budget=64, pages=8, snapshots=snapshots), is_due=lambda: False)
    pair.add(Job(0, [1] * 33, 5))
    pair.tick(4)
    pair.reset(pair.prefill)
    for request_id in range(1, 4):
        pair.prefill.add(Job(request_id, [request_id + 1] * 60, 1))
    pair.prefill.tick(12)
    pair.is_due = lambda: True
    pair.run()
    assert pair.decode.counters.pulled_tokens == 32

    pair.is_due = lambda: False
    pair.add(Job(4, [9] * 33, 5))
    pair.tick(4)
    pair.reset(pair.decode)
    assert pair.decode.scheduler.load.held_pages == 3
    pair.is_due = lambda: True
    pair.run()


def test_a_request_whose_states_did_not_come_starts_from_its_own_nodes_snapshot():
    pair = Pair(limits_of(128, seqs=2, budget=128, pages=32, snapshots=4))
    pair.run(Job(0, [7] * 40, 1))
    pair.fails = lambda: True
    pair.run(Job(1, [7] * 70, 1))
    assert pair.decode.device.computed == (40 - 32) + (70 - 32)
