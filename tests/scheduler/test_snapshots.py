"""A model with states reuses prefixes through snapshots. The pretend device checks every state that a span reads."""

import pytest

from snugllm.spec.copies import InSnapshot
from snugllm.spec.messages import Job, ResetPrefixCache
from snugllm.spec.sampling import Sampling
from tests.support.simulation import POISON, Simulation, answer_alone, limits_of

SYSTEM = [7] * 64


def with_snapshots(count, **keywords):
    return Simulation(limits_of(256, seqs=8, budget=256, pages=128, snapshots=count), **keywords)


def test_a_prompt_goes_on_from_near_the_end_of_an_earlier_one():
    simulation = with_snapshots(4)
    first = Job(0, [1] * 40, max_tokens=30)
    simulation.run(first)
    assert simulation.hits(first.prompt) == 32
    second = first.prompt + answer_alone(first) + [2] * 20
    assert simulation.hits(second) == 32
    assert simulation.hits([*second, 3]) == 80


def test_a_snapshot_is_taken_where_prompts_branch():
    simulation = with_snapshots(4)
    assert [simulation.hits(SYSTEM + [i] * 40) for i in range(3)] == [0, 0, 64]


def test_without_snapshots_there_are_no_hits_and_prompts_are_not_cut():
    simulation = with_snapshots(0)
    assert [simulation.hits([1] * 40) for _ in range(2)] == [0, 0]
    assert simulation.counters.steps == 2


def test_a_prompt_takes_its_snapshot_as_it_passes_and_is_cut_only_for_a_second_one():
    simulation = with_snapshots(4)
    steps = []
    for tail in range(3):
        simulation.hits(SYSTEM + [tail] * 40)
        steps.append(simulation.counters.steps)
    assert steps == [1, 3, 4]


def test_the_least_recently_used_snapshot_is_evicted():
    simulation = with_snapshots(2)
    assert [simulation.hits([token] * 40) for token in (1, 2, 1, 3, 1, 2)] == [0, 0, 32, 0, 32, 0]


def test_short_prompts_evict_a_long_ones_snapshot_only_once_they_have_lost_as_many_tokens():
    simulation = with_snapshots(2)
    long = [0] * 250
    simulation.hits(long)
    for token in range(1, 11):
        simulation.hits([token] * 30)
    assert simulation.hits(long) == 240
    for token in range(11, 31):
        simulation.hits([token] * 30)
    assert simulation.hits(long) == 0


def test_a_snapshot_is_of_no_use_once_its_pages_are_evicted():
    simulation = Simulation(limits_of(64, seqs=1, budget=64, pages=4, snapshots=4))
    assert [simulation.hits([token] * 40) for token in (1, 2, 1, 1)] == [0, 0, 0, 32]


@pytest.mark.parametrize("snapshots", [1, 8])
def test_the_answers_to_one_prompt_compute_it_once(snapshots):
    simulation = with_snapshots(snapshots)
    simulation.run(*(Job(i, SYSTEM + [1] * 8, 1) for i in range(6)))
    assert simulation.device.computed == 64 + 6 * 8
    assert simulation.counters.steps == 2


def test_prompts_that_arrive_together_compute_their_system_prompt_twice():
    simulation = with_snapshots(8)
    simulation.run(*(Job(i, SYSTEM + [10 + i] * 30, 1) for i in range(6)))
    assert simulation.device.computed == 2 * 64 + 6 * 30


def test_others_pass_a_request_that_waits_for_a_snapshot_and_it_goes_on_if_that_never_comes():
    simulation = with_snapshots(8)
    jobs = [Job(0, [*SYSTEM, 1], 2), Job(1, [*SYSTEM, 1], 2), Job(2, [3], 1)]
    simulation.add(*jobs)
    simulation.tick()
    simulation.abort(0)
    simulation.run()
    assert list(simulation.finished) == [0, 2, 1]
    simulation.assert_right(jobs[1])


def test_nobody_waits_for_the_snapshot_of_a_request_whose_mask_is_late():
    simulation = with_snapshots(8, is_late=lambda: True)
    plain = Job(1, [*SYSTEM, 1], 2)
    simulation.add(Job(0, [*SYSTEM, 1], 2, Sampling(masked=True)), plain)
    simulation.tick(6)
    assert simulation.answers == {1: answer_alone(plain)}


def test_salts_the_off_switch_and_a_reset_cover_snapshots():
    simulation = with_snapshots(4)
    prompt = [1] * 40
    assert [simulation.hits(prompt, prefix_caching=False) for _ in range(2)] == [0, 0]
    assert not any(isinstance(place, InSnapshot) for place in simulation.device.states)
    assert [simulation.hits(prompt, cache_salt=salt) for salt in ("a", "b", "a")] == [0, 0, 32]
    simulation.engine.submit(ResetPrefixCache())
    simulation.hits([1] * 60, cache_salt="a")  # It brings the pages back, but not the snapshot.
    assert simulation.hits(prompt, cache_salt="a") == 0


def test_a_scored_prompt_takes_no_hit_but_leaves_a_snapshot():
    simulation = with_snapshots(4)
    scored = Sampling(prompt_logprobs=0)
    assert [simulation.hits([1] * 40, sampling=each) for each in (scored, scored, Sampling())] == [0, 0, 32]


def test_a_snapshot_that_led_to_nan_is_retracted():
    """The first prompt's snapshot is spoilt by the prompt beside it, and the third brings its pages back."""
    simulation = with_snapshots(4)
    simulation.run(Job(0, [1] * 40, 1), Job(1, [2, POISON], 1))
    simulation.hits([1] * 60)
    preemptions = simulation.counters.preemptions
    assert simulation.hits([1] * 40) == 0
    assert simulation.counters.preemptions == preemptions


def test_a_preempted_request_resumes_from_its_snapshot():
    simulation = Simulation(limits_of(128, seqs=2, budget=128, pages=7, snapshots=2))
    jobs = [Job(0, [1] * 20, max_tokens=40), Job(1, [2] * 40, max_tokens=40)]
    simulation.run(*jobs)
    assert simulation.counters.preemptions == 1
    assert simulation.device.computed == (20 + 39) + (40 + 39) + (64 - 32)
    for job in jobs:
        simulation.assert_right(job)


def test_pages_that_match_count_as_used_although_they_are_computed_again():
    simulation = Simulation(limits_of(256, seqs=1, budget=256, pages=16, snapshots=8))
    branch = [1] * 48 + [2] * 24
    assert [simulation.hits(prompt) for prompt in ([1] * 72, [3] * 72, branch)] == [0, 0, 0]
    simulation.hits([4] * 176)  # It evicts four pages.
    assert simulation.hits(branch) == 64


@pytest.mark.parametrize("length", range(64, 80))
def test_the_next_turn_hits_although_the_template_drops_the_end_of_the_prompt(length):
    simulation = with_snapshots(4)
    think = [8, 9, 10, 9]
    simulation.hits([1] * length + think)
    assert simulation.hits([1] * length + [2] * 30) > length - 24


def test_conversations_that_take_turns_need_two_snapshots_each():
    simulation = Simulation(limits_of(512, seqs=1, budget=512, pages=128, snapshots=6))
    conversations = [[token] * 100 for token in (1, 2, 3)]
    for turn in range(5):
        for conversation in conversations:
            hits = simulation.hits(conversation, max_tokens=40)
            assert turn == 0 or hits > len(conversation) - 60 - 24
            conversation += answer_alone(Job(0, conversation, 40)) + [4] * 20


@pytest.mark.parametrize("agents", [1, 3])
def test_a_long_tool_loop_keeps_the_snapshot_of_the_users_message(agents):
    """At the user's next message, the template drops the loop's reasoning, so the prompt differs from there on."""
    simulation = Simulation(limits_of(512, seqs=1, budget=512, pages=128, snapshots=2 * agents))
    questions = [[agent] * 100 for agent in range(agents)]
    for question in questions:
        simulation.hits(question)
    for call in range(1, 11):
        for question in questions:
            prompt = question + [8] * 30 * call
            assert simulation.hits(prompt, in_tool_loop=True) > len(prompt) - 30 - 24
    assert simulation.hits(questions[0] + [9] * 200) == 80


def test_a_long_prompt_ends_although_other_clients_keep_coming():
    simulation = Simulation(limits_of(256, seqs=2, budget=16, pages=64, snapshots=2))
    long = Job(1, [2] * 200, max_tokens=1)
    simulation.add(Job(0, [1], max_tokens=250), long)
    for client in range(2, 40):
        simulation.tick(4)
        simulation.add(Job(client, [3], max_tokens=1, client=client))
    assert long.request_id in simulation.finished
    simulation.run()
    simulation.assert_right(long)
