"""The choice of keys is exact, whatever the scores are like."""

import copy

import pytest
import torch

from tests.support.gpus import H100
from tests.support.operations import TestLauncher, planned_launcher
from tests.support.sparse import SCORES, choose_keys


def assert_chooses_as_a_stable_sort(operation, launcher):
    twin = copy.deepcopy(operation)
    twin.reference(twin.into)
    assert torch.equal(launcher.run(operation), twin.into)


def interpreted():
    return TestLauncher(lambda launch: next(iter(launch.tiles)), H100)


@pytest.mark.interpreter
@pytest.mark.parametrize("scores", SCORES)
def test_the_best_keys_are_chosen(scores):
    torch.manual_seed(0)
    spans = [(90, 1), (0, 1), (20, 2), (126, 1), (700, 1)]
    assert_chooses_as_a_stable_sort(choose_keys(spans, top_k=21, scores=scores, first=1), interpreted())


@pytest.mark.interpreter
def test_an_incomplete_group_follows_the_chosen_ones():
    operation = choose_keys([(3, 2), (300, 2), (5, 2)], top_k=5 + 1)
    operation.tails = torch.tensor([1, 0, 0, 3, 2, 0, 0], dtype=torch.int32)
    assert_chooses_as_a_stable_sort(operation, interpreted())
    assert (operation.into >= 0).sum(1).tolist() == [5, 5, 5, 6, 6, 5, 0]


@pytest.mark.interpreter
def test_scores_that_are_not_numbers_still_give_distinct_keys_of_the_request():
    operation = choose_keys([(200, 1)], top_k=21)
    operation.scores[0, ::2] = torch.nan
    operation.scores[0, 1::2] = -torch.nan
    chosen = interpreted().run(operation)[0]
    assert len(chosen.unique()) == 21
    assert torch.isin(chosen // 16, operation.pages).all()


@pytest.mark.gpu
@pytest.mark.parametrize("top_k", [21, 2048, 8192])
@pytest.mark.parametrize("scores", SCORES)
def test_on_a_gpu_the_best_keys_are_chosen(scores, top_k):
    torch.manual_seed(0)
    with torch.device("cuda"):
        operation = choose_keys([(5, 1), (2040, 20), (8190, 5), (131071, 3), (1_000_000, 1)], top_k, scores)
        assert_chooses_as_a_stable_sort(operation, planned_launcher())
