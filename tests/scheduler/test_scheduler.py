"""These tests run the scheduler in the real loop, against a pretend device."""

import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from snugllm.spec.messages import Job, ResetPrefixCache
from snugllm.spec.sampling import Sampling
from snugllm.spec.step import PAGE_SIZE
from tests.support.drafters import draft_in_turn
from tests.support.simulation import POISON, Simulation, answer_alone, limits_of, random_job


@pytest.mark.parametrize("snapshots", [None, 0, 1, 6])
@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 2**32),
    pages=st.integers(1, 14),
    seqs=st.integers(1, 8),
    spare_budget=st.integers(0, 60),
    arrival_rate=st.floats(0.05, 1),
    abort_rate=st.sampled_from([0, 0.02, 0.3]),
    late_rate=st.sampled_from([0, 0, 0.5]),
    poison_rate=st.sampled_from([0, 0.3]),
    drafts=st.sampled_from([0, 3, 15]),
    in_ram=st.sampled_from([(0, 0), (2, 1), (9, 4), (60, 20)]),
)
def test_random_traffic(
    snapshots, drafts, seed, pages, seqs, spare_budget, arrival_rate, abort_rate, late_rate, poison_rate, in_ram
):
    rng = random.Random(seed)
    context = rng.randint(2, min(pages * PAGE_SIZE, 90))
    limits = limits_of(context, seqs, seqs + spare_budget, pages, snapshots, drafts, *in_ram)
    simulation = Simulation(limits, is_late=lambda: rng.random() < late_rate, is_busy=lambda: rng.random() < 0.7)
    jobs = []
    while len(jobs) < 20:
        if rng.random() < arrival_rate:
            job = random_job(rng, len(jobs), context, jobs, scored_rate=0.1)
            if rng.random() < poison_rate:
                job = replace(job, prompt=[*job.prompt[:-1], POISON])
            jobs.append(job)
            simulation.add(job)
        if jobs and rng.random() < abort_rate:
            simulation.abort(rng.choice(jobs).request_id)
        if rng.random() < abort_rate:
            simulation.engine.submit(ResetPrefixCache())
        if rng.random() < abort_rate / 10:
            simulation.reset()
        simulation.tick()
    simulation.run()
    for job in jobs:
        simulation.assert_right(job)


def test_the_youngest_is_preempted_and_resumes():
    simulation = Simulation(limits_of(64, seqs=4, budget=64, pages=4))
    jobs = [Job(i, [i] * 20, 40) for i in range(2)]
    simulation.run(*jobs)
    assert simulation.counters.preemptions == 1
    assert list(simulation.finished) == [0, 1]
    assert [simulation.answers[i] for i in range(2)] == [answer_alone(job) for job in jobs]


def test_no_request_is_preempted_for_drafts_that_may_be_rejected():
    limits = limits_of(32, seqs=2, budget=32, pages=2, drafts=7)
    simulation = Simulation(limits)
    draft_in_turn(simulation.scheduler, limits, [7])
    simulation.device.wrong_rate = 1
    jobs = [Job(0, [1, 2], 20), Job(1, [3, 4], 8)]
    simulation.run(*jobs)
    assert simulation.counters.draft_tokens
    assert simulation.counters.preemptions == 0


def test_an_abort_frees_the_slot_and_pages_within_a_step():
    simulation = Simulation(limits_of(64, seqs=1, budget=64, pages=4))
    simulation.add(Job(0, [1] * 40, 20))
    simulation.tick(3)
    simulation.abort(0)
    assert simulation.scheduler.load.held_pages == 3  # The step in flight is still writing.
    simulation.tick()
    assert simulation.scheduler.load.held_pages == 0
    assert simulation.scheduler.idle


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    simulation = Simulation(limits_of(64, seqs=1, budget=64, pages=6))

    def hits(token):
        return simulation.hits([token] * 33)

    assert [hits(1), hits(2), hits(1)] == [0, 0, 32]
    assert hits(3) == 0  # It takes the two free pages, and the last page of prompt 2.
    assert [hits(1), hits(2)] == [32, 16]


def test_prompts_that_arrive_together_share_their_prefix():
    simulation = Simulation(limits_of(64, seqs=4, budget=256, pages=16))
    simulation.run(*(Job(i, [7] * 32 + [i], 3) for i in range(4)))
    assert simulation.counters.cached_tokens == 3 * 32
    assert simulation.counters.steps == 3


def test_decodes_go_on_while_a_long_prompt_is_chunked():
    simulation = Simulation(limits_of(256, seqs=2, budget=9, pages=32))
    simulation.add(Job(0, [1], 50), Job(1, [2] * 200, 1))
    for _ in range(10):
        simulation.tick()
        [(step, _)] = simulation.device.in_flight
        assert [len(span.tokens) for span in step.spans] == [1, 8]


def test_a_client_with_many_answers_makes_way_for_a_later_one():
    simulation = Simulation(limits_of(128, seqs=4, budget=64, pages=32))
    many = [Job(i, [1] * 20, 100, client=0) for i in range(128)]
    later = Job(128, [2] * 20, 5, client=128)
    simulation.add(*many)
    simulation.tick(5)
    simulation.run(later)
    assert next(iter(simulation.finished)) == later.request_id
    assert simulation.counters.preemptions == 1
    assert all(simulation.answers[job.request_id] == answer_alone(job) for job in [*many, later])


def test_a_client_with_many_answers_gives_up_pages_too():
    simulation = Simulation(limits_of(128, seqs=8, budget=256, pages=12))
    simulation.add(*(Job(i, [i] * 49, 14, client=0) for i in range(3)))
    simulation.tick()
    simulation.run(Job(3, [9] * 49, 2, client=3))
    assert next(iter(simulation.finished)) == 3


def test_clients_with_many_answers_take_turns():
    simulation = Simulation(limits_of(64, seqs=1, budget=64, pages=4))
    simulation.run(*(Job(10 * client + i, [1], 3, client=client) for client in range(3) for i in range(3)))
    assert list(simulation.finished) == [0, 10, 20, 1, 11, 21, 2, 12, 22]


@pytest.mark.parametrize("snapshots", [None, 2])
def test_a_request_that_borrowed_what_is_spoilt_computes_it_again(snapshots):
    simulation = Simulation(limits_of(64, seqs=2, budget=128, pages=16, snapshots=snapshots))
    poisoned = Job(0, [7] * 32 + [POISON], 5)
    innocent = Job(1, [7] * 32 + [1], 5)
    simulation.run(poisoned, innocent)
    assert simulation.finished[0] == "error"
    assert simulation.answers[1] == answer_alone(innocent)


def test_a_late_mask_computes_nothing_again_and_keeps_no_page_from_others():
    lateness = itertools.cycle([True, True, False])
    simulation = Simulation(limits_of(64, seqs=2, budget=128, pages=16), is_late=lambda: next(lateness))
    masked = Job(0, [7] * 32, 3, Sampling(masked=True))
    longer = Job(1, [7] * 40, 3)
    simulation.run(masked, longer)
    assert simulation.device.computed == (32 + 2) + (8 + 2)
    assert [simulation.answers[i] for i in range(2)] == [answer_alone(masked), answer_alone(longer)]


@pytest.mark.parametrize("late_steps", range(4, 8))
def test_a_prompt_that_was_held_up_does_not_join_a_suspects_second_try(late_steps):
    simulation = Simulation(
        limits_of(64, seqs=3, budget=16, pages=16), is_late=lambda: simulation.counters.steps <= late_steps
    )
    innocent = Job(2, [1] * 40, 1)
    simulation.run(Job(0, [3] * 19 + [POISON], 1, Sampling(masked=True)), Job(1, [2, POISON], 1), innocent)
    assert simulation.answers[2] == answer_alone(innocent)
