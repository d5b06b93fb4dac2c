import numpy as np

from snugllm.model.experts.popularity import PERIOD, Popularity

LAYERS, EXPERTS, SLOTS = 3, 32, 4


def popularity():
    resident = np.tile(np.arange(EXPERTS) < SLOTS, (LAYERS, 1))
    elsewhere = np.arange(EXPERTS) == EXPERTS - 1  # on another rank
    return Popularity(resident, ~resident & ~elsewhere)


def run(placement, chances, periods):
    rng = np.random.default_rng(0)
    return [swap for _ in range(periods) for swap in placement.update(rng.binomial(PERIOD, chances))]


def test_slots_go_to_the_experts_in_use_and_follow_a_change():
    placement = popularity()
    for favourites in ([9, 10, 20, 21], [2, 9, 14, 15]):
        chances = np.full((LAYERS, EXPERTS), 0.05)
        chances[:, [*favourites, EXPERTS - 1]] = 0.7
        run(placement, chances, periods=30)
        assert [np.flatnonzero(row).tolist() for row in placement.resident] == [favourites] * LAYERS
        assert (placement.resident ^ placement.hosted).sum(1).tolist() == [EXPERTS - 1] * LAYERS


def test_even_routing_moves_almost_nothing():
    periods, chance = 200, 0.25
    reads = periods * PERIOD * LAYERS * EXPERTS * chance
    assert len(run(popularity(), np.full((LAYERS, EXPERTS), chance), periods)) < reads / 200
