"""What the device evicts comes back from RAM. The pretend device checks every page and state that a span reads."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from snugllm.spec.copies import InPages, InRamPages, InRamSnapshot
from snugllm.spec.messages import Job, ResetPrefixCache
from tests.support.simulation import POISON, VOCAB, Simulation, limits_of

with_and_without_states = pytest.mark.parametrize("snapshots", [None, 1], ids=["paged", "with-states"])


def holding_one_prompt(snapshots, ram_pages=64, ram_snapshots=16):
    limits = limits_of(80, 2, 80, pages=5, snapshots=snapshots, ram_pages=ram_pages, ram_snapshots=ram_snapshots)
    return Simulation(limits)


def hits(simulation, tokens, **fields):
    return [simulation.hits([token] * 75, **fields) for token in tokens]


@with_and_without_states
def test_an_evicted_prompt_comes_back_and_is_saved_only_once(snapshots):
    simulation = holding_one_prompt(snapshots)
    assert hits(simulation, [1, 2, 3, 1, 2, 3, 1]) == [0, 0, 0, 64, 64, 64, 64]
    copied = simulation.device.copied
    assert copied[InPages, True] + copied[InPages, False] == 3 * 4
    assert copied[InRamSnapshot, True] == (4 if snapshots else 0)


def test_a_hit_may_be_partly_on_the_device():
    simulation = holding_one_prompt(None)
    hits(simulation, [1])
    simulation.hits([2] * 40)
    assert hits(simulation, [1]) == [64]
    assert simulation.device.copied[InRamPages, True] == 2


def test_full_ram_loses_the_oldest_prompt_from_its_end():
    assert hits(holding_one_prompt(None, ram_pages=6), [1, 2, 3, 1]) == [0, 0, 0, 32]


def test_ram_that_is_smaller_than_a_prompt_keeps_its_beginning():
    assert hits(holding_one_prompt(None, ram_pages=3), [1, 2, 1]) == [0, 0, 48]


def test_short_prompts_leave_a_long_ones_snapshot_in_ram():
    simulation = holding_one_prompt(1, ram_snapshots=2)
    hits(simulation, [0])
    for token in range(1, 5):
        simulation.hits([token] * 30)
    assert hits(simulation, [0]) == [64]


def test_tool_loops_leave_the_snapshots_of_their_users_messages_in_ram():
    simulation = Simulation(limits_of(512, seqs=1, budget=512, pages=128, snapshots=2, ram_pages=512, ram_snapshots=12))
    messages = [[agent] * 100 for agent in range(4)]
    for calls in range(11):
        for message in messages:
            simulation.hits(message + [8] * 30 * calls, in_tool_loop=calls > 0)
    assert [simulation.hits(message + [9] * 20) for message in messages] == [80] * 4


def test_under_a_steady_load_no_step_waits_for_a_save():
    simulation = Simulation(limits_of(256, seqs=2, budget=256, pages=80, ram_pages=400))
    for token in range(30):
        simulation.hits([token] * 100, max_tokens=20)
    assert simulation.device.copied[InPages, False] > 100
    assert simulation.device.copied[InPages, True] == 0


def test_nothing_is_saved_while_the_device_has_room():
    simulation = Simulation(limits_of(64, seqs=2, budget=64, pages=80, ram_pages=400))
    for token in range(10):
        simulation.hits([token] * 50)
    assert not simulation.device.copied


@with_and_without_states
def test_salts_the_off_switch_and_a_reset_cover_it(snapshots):
    simulation = holding_one_prompt(snapshots)
    assert hits(simulation, [1, 2, 1], prefix_caching=False) == [0, 0, 0]
    assert not simulation.device.ram_pages
    assert [simulation.hits([1] * 75, cache_salt=salt) for salt in "aba"] == [0, 0, 64]
    assert hits(simulation, [1], cache_salt="b", prefix_caching=False) == [0]
    simulation.engine.submit(ResetPrefixCache())
    assert hits(simulation, [1, 2], cache_salt="b") == [0, 0]
    simulation.reset()
    assert hits(simulation, [1], cache_salt="b") == [0]


def test_a_snapshot_that_led_to_nan_is_retracted_from_ram_too():
    """The second prompt spoils the first, whose snapshot is saved before the host hears of it."""
    simulation = Simulation(limits_of(80, seqs=3, budget=80, pages=20, snapshots=1, ram_pages=64, ram_snapshots=16))
    simulation.run(Job(0, [1] * 40, 3), Job(1, [2, POISON], 1))
    assert any(isinstance(place, InRamSnapshot) for place in simulation.device.states)
    simulation.hits([1] * 60)
    preemptions = simulation.counters.preemptions
    assert simulation.hits([1] * 40) == 0
    assert simulation.counters.preemptions == preemptions


@with_and_without_states
@settings(max_examples=25, deadline=None, derandomize=True)
@given(seed=st.integers(0, 2**32), ram_pages=st.sampled_from([16, 40, 200]))
def test_requests_are_cancelled_and_preempted_while_saves_are_in_flight(snapshots, seed, ram_pages):
    rng = random.Random(seed)
    limits = limits_of(128, 4, 48, pages=12, snapshots=snapshots, ram_pages=ram_pages, ram_snapshots=ram_pages // 2)
    simulation = Simulation(limits)
    stems = [rng.choices(range(VOCAB), k=60) for _ in range(4)]
    cancelled = 0
    preempted = 0
    while cancelled < 3 or preempted < 2 or not simulation.device.copied[InRamPages, True]:
        assert len(simulation.jobs) < 2000
        if simulation.scheduler.load.waiting < 2:
            prompt = rng.choice(stems)[: rng.choice([0, 40, 60])] + rng.choices(range(VOCAB), k=rng.randint(1, 8))
            simulation.add(Job(len(simulation.jobs), prompt, rng.randint(1, 60)))
        is_saving = bool(simulation.device.saving)
        unfinished = sorted(simulation.jobs.keys() - simulation.finished.keys())
        if is_saving and rng.random() < 0.3:
            simulation.abort(rng.choice(unfinished))
            cancelled += 1
        before = simulation.counters.preemptions
        simulation.tick()
        preempted += (is_saving or bool(simulation.device.saving)) and simulation.counters.preemptions > before
    simulation.run()
    for job in simulation.jobs.values():
        simulation.assert_right(job)
