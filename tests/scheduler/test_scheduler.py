"""The scheduler against a pretend device."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from snugllm.spec.limits import Limits
from snugllm.spec.messages import Job
from snugllm.spec.step import PAGE_SIZE
from tests.support.simulation import POISON, Simulation, answer_alone, random_job


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 2**32),
    pages=st.integers(1, 14),
    seqs=st.integers(1, 8),
    spare_budget=st.integers(0, 60),
    arrival_rate=st.floats(0.05, 1),
    abort_rate=st.sampled_from([0, 0.02, 0.3]),
    late_rate=st.sampled_from([0, 0, 0.3]),
    poison_rate=st.sampled_from([0, 0.3]),
)
def test_random_traffic(seed, pages, seqs, spare_budget, arrival_rate, abort_rate, late_rate, poison_rate):
    rng = random.Random(seed)
    context = rng.randint(2, min(pages * PAGE_SIZE, 90))
    limits = Limits(context, seqs, seqs + spare_budget, pages * PAGE_SIZE)
    simulation = Simulation(limits, is_late=lambda: rng.random() < late_rate)
    jobs = []
    while len(jobs) < 20:
        if rng.random() < arrival_rate:
            job = random_job(rng, len(jobs), context, jobs)
            if rng.random() < poison_rate:
                job = replace(job, prompt=[*job.prompt[:-1], POISON])
            jobs.append(job)
            simulation.scheduler.add(job)
        if jobs and rng.random() < abort_rate:
            victim = rng.choice(jobs).request_id
            simulation.scheduler.abort(victim)
            simulation.finished.setdefault(victim, "abort")
        if rng.random() < abort_rate:
            simulation.scheduler.pool.forget()
        simulation.tick()
    simulation.run()

    for job in jobs:
        answer, expected = simulation.answers[job.request_id], answer_alone(job)
        if POISON in job.prompt:
            assert simulation.finished[job.request_id] in ("error", "abort")
        elif simulation.finished[job.request_id] == "abort":
            assert answer == expected[: len(answer)]
        else:
            assert answer == expected
            assert simulation.finished[job.request_id] == ("stop" if answer[-1] in job.stop_token_ids else "length")


def test_the_youngest_is_preempted_and_resumes():
    simulation = Simulation(Limits(64, 4, 64, 64))
    jobs = [Job(i, [i] * 20, 40) for i in range(2)]
    simulation.run(*jobs)
    assert simulation.scheduler.counters.preemptions == 1
    assert list(simulation.finished) == [0, 1]
    assert [simulation.answers[i] for i in range(2)] == list(map(answer_alone, jobs))


def test_an_abort_frees_the_slot_and_pages_within_a_step():
    simulation = Simulation(Limits(64, 1, 64, 64))
    simulation.scheduler.add(Job(0, [1] * 40, 20))
    for _ in range(3):
        simulation.tick()
    simulation.scheduler.abort(0)
    assert simulation.scheduler.pool.available == 1  # The step in flight is still writing.
    simulation.tick()
    assert simulation.scheduler.pool.available == 4
    assert simulation.scheduler.idle


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    simulation = Simulation(Limits(64, 1, 64, 6 * PAGE_SIZE))
    ids = iter(range(99))

    def hits(token, length=33):
        before = simulation.scheduler.counters.cached_tokens
        simulation.run(Job(next(ids), [token] * length, 1))
        return simulation.scheduler.counters.cached_tokens - before

    assert [hits(1), hits(2), hits(1)] == [0, 0, 32]
    assert hits(3) == 0  # It takes the two free pages, and the last page of prompt 2.
    assert [hits(1), hits(2)] == [32, 16]


def test_prompts_that_arrive_together_share_their_prefix():
    simulation = Simulation(Limits(64, 4, 256, 256))
    simulation.run(*(Job(i, [7] * 32 + [i], 3) for i in range(4)))
    assert simulation.scheduler.counters.cached_tokens == 3 * 32
    assert simulation.scheduler.counters.steps == 3


def test_decodes_go_on_while_a_long_prompt_is_chunked():
    simulation = Simulation(Limits(256, 2, 9, 512))
    simulation.scheduler.add(Job(0, [1], 50))
    simulation.scheduler.add(Job(1, [2] * 200, 1))
    for _ in range(10):
        simulation.tick()
        assert simulation.in_flight[0].shape[:3] == (1, 1, 9)


def test_a_client_with_many_answers_makes_way_for_a_later_one():
    simulation = Simulation(Limits(128, 4, 64, 512))
    many = [Job(i, [1] * 20, 100, client=0) for i in range(128)]
    for job in many:
        simulation.scheduler.add(job)
    for _ in range(5):
        simulation.tick()
    simulation.run(later := Job(128, [2] * 20, 5, client=128))
    assert next(iter(simulation.finished)) == later.request_id
    assert simulation.scheduler.counters.preemptions == 1
    assert all(simulation.answers[job.request_id] == answer_alone(job) for job in [*many, later])


def test_a_client_with_many_answers_gives_up_pages_too():
    simulation = Simulation(Limits(128, 8, 256, 12 * PAGE_SIZE))
    for i in range(3):
        simulation.scheduler.add(Job(i, [i] * 49, 14, client=0))
    simulation.tick()
    simulation.run(Job(3, [9] * 49, 2, client=3))
    assert next(iter(simulation.finished)) == 3


def test_clients_with_many_answers_take_turns():
    simulation = Simulation(Limits(64, 1, 64, 64))
    simulation.run(*(Job(10 * client + i, [1], 3, client=client) for client in range(3) for i in range(3)))
    assert list(simulation.finished) == [0, 10, 20, 1, 11, 21, 2, 12, 22]


def test_a_request_that_borrowed_spoilt_pages_computes_them_again():
    simulation = Simulation(Limits(64, 2, 128, 256))
    poisoned, innocent = Job(0, [7] * 32 + [POISON], 5), Job(1, [7] * 32 + [1], 5)
    simulation.run(poisoned, innocent)
    assert simulation.finished[0] == "error"
    assert simulation.answers[1] == answer_alone(innocent)
