import math

from snugllm.cli.tune.search import descend

CHOICES = {"BLOCK": (16, 32, 64, 128), "num_stages": (2, 3, 4)}
START = {"BLOCK": 16, "num_stages": 1, "TILES": 2}


def bowl(tile):
    return 1 + abs(math.log2(tile["BLOCK"] / 64)) + abs(tile["num_stages"] - 3)


def test_the_walk_ends_at_the_fastest_tile_and_times_none_twice():
    timed = []
    best, speed_up = descend(START, CHOICES, list, lambda tile: timed.append(tile) or bowl(tile))
    assert (best, speed_up) == ({"BLOCK": 64, "num_stages": 3, "TILES": 2}, 5)
    assert len(timed) == len({str(tile) for tile in timed})


def test_a_tile_that_does_not_fit_is_never_timed():
    def cost(tile):
        assert tile["BLOCK"] <= 32
        return bowl(tile)

    best, _ = descend(START, CHOICES, lambda tiles: [tile for tile in tiles if tile["BLOCK"] <= 32], cost)
    assert (best["BLOCK"], best["num_stages"]) == (32, 3)


def test_the_default_stays_unless_another_is_clearly_faster():
    for others in (0.99, math.inf):
        assert descend(START, CHOICES, list, lambda tile, time=others: 1 if tile == START else time) == (START, 1)
