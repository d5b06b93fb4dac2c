"""The number of drafts follows their acceptance and their cost. The device here is a formula."""

import random

import pytest

from snugllm.scheduler.drafting import Decodes, DraftPolicy
from tests.support.simulation import limits_of

LIMITS = limits_of(64, seqs=256, budget=8192, pages=4, drafts=7)


def gain(policy, steps, *, rows, chance, cost, context=100):
    """Return the speed over plain decoding. Each draft adds `cost` of a step, and each choice is made a step ahead."""
    rng = random.Random(0)
    tokens = seconds = 0
    decodes = Decodes(rows, context)
    plain = 1 + context / 10_000
    drafts = policy.choose(decodes)
    for _ in range(steps):
        following = policy.choose(decodes)
        accepted = [next(n for n in range(drafts + 1) if n == drafts or rng.random() >= chance) for _ in range(rows)]
        policy.record(decodes, drafts, accepted, seconds=plain * (1 + cost * drafts) * rng.uniform(0.98, 1.02))
        tokens += 1 + sum(accepted) / rows
        seconds += 1 + cost * drafts
        drafts = following
    return tokens / seconds


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("cost", [0.02, 0.1, 0.35, 1.1])
@pytest.mark.parametrize("chance", [0, 0.3, 0.75, 1])
def test_it_comes_near_the_best_fixed_number(chance, cost, rows):
    speeds = [sum(chance**n for n in range(drafts + 1)) / (1 + cost * drafts) for drafts in LIMITS.rows_by_drafts]
    margin = 0.985 if chance == 0 else 0.93
    assert gain(DraftPolicy(LIMITS), 4200, rows=rows, chance=chance, cost=cost) >= margin * max(speeds)


def test_it_drafts_again_once_drafts_are_right_again():
    policy = DraftPolicy(LIMITS)
    gain(policy, 1000, rows=1, chance=0, cost=0.35)
    assert gain(policy, 500, rows=1, chance=1, cost=0.35) > 1.5


def test_a_large_batch_gets_no_more_drafts_than_a_step_holds():
    policy = DraftPolicy(LIMITS)
    gain(policy, 30, rows=200, chance=1, cost=0)
    assert policy.choose(Decodes(200, 100)) == 1


def test_it_stops_soon_once_drafts_are_wrong():
    policy = DraftPolicy(LIMITS)
    gain(policy, 1000, rows=1, chance=1, cost=0.35)
    gain(policy, 60, rows=1, chance=0, cost=0.35)
    assert policy.choose(Decodes(1, 100)) == 0


@pytest.mark.parametrize(("before", "after"), [(40_000, 100), (100, 40_000)])
@pytest.mark.parametrize(("chance", "least"), [(0, 0.9), (1, 2)])
def test_costs_from_other_contexts_do_not_mislead_it(before, after, chance, least):
    policy = DraftPolicy(LIMITS)
    gain(policy, 100, rows=4, chance=1, cost=0.35, context=before)
    assert gain(policy, 500, rows=4, chance=chance, cost=0.35, context=after) > least
