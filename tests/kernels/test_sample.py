"""The sampler against transformers' logits processors."""

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    SequenceBiasLogitsProcessor,
    SuppressTokensLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from snugllm.engine.runner.sampling import MaskAndBiasStaging, seen_row
from snugllm.kernels.sampling.sample import Sample, SampleWork, mask_and_bias_width
from snugllm.kernels.sampling.settings import SampleSettings
from snugllm.spec.sampling import Sampling
from snugllm.spec.step import NO_TOKEN, History, Span, Step
from tests.support.latent import by_reference
from tests.support.operations import planned_launcher

VOCAB = 50
SAMPLES = 4000
NEUTRAL = dict(zip(SampleSettings._fields, (1, 0, 1, 0, 1, 0, 0, 0.5), strict=True))
PROMPT = [1, 2, 3, 3, 9]
OUTPUT = [3, 4, 4, 4, 7]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def sample(request):
    device = request.param

    def sample(logits, rows=1, bias=None, mask=None, **given):
        vocab = len(logits)
        columns = [torch.as_tensor(value).float().expand(rows) for value in (NEUTRAL | given).values()]
        sampling = Sampling(logit_bias=bias, masked=True)
        span = Span(request_id=0, slot=0, start=0, tokens=[0], pages=[0], sampling=sampling, samples=True)
        staging = MaskAndBiasStaging(torch.zeros(2, mask_and_bias_width(vocab), dtype=torch.int32), torch.zeros(1))
        operation = Sample(
            logits=logits.repeat(rows, 1).to(device),
            settings=torch.stack(columns, dim=1).to(device),
            work=SampleWork(),
            slots=torch.arange(rows, dtype=torch.int32, device=device),
            seen=seen_row(History(PROMPT, OUTPUT), vocab).repeat(rows, 1).to(device),
            mask_and_bias_rows=torch.ones(rows, dtype=torch.int32, device=device),
            masks_and_biases=staging.write(Step([span]), masks={0: [mask]})[0].to(device),
            into=torch.empty(rows, dtype=torch.int64, device=device),
        )
        tokens = planned_launcher().run(operation) if device == "cuda" else by_reference(operation)
        return tokens.cpu()

    return sample


def assert_sampled_from(expected_logits, sample, logits, **settings):
    """Evenly spaced random numbers give each token its probability's share of the samples, within one."""
    tokens = sample(logits, SAMPLES, uniform=(torch.arange(SAMPLES) + 0.5) / SAMPLES, **settings)
    counts, probabilities = torch.bincount(tokens, minlength=VOCAB), expected_logits.softmax(-1)
    assert (counts - SAMPLES * probabilities).abs().max() <= 1.01
    assert not counts[probabilities == 0].any()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.6},
        {"top_k": 5},
        {"top_p": 0.7},
        {"top_p": 0.0},
        {"min_p": 0.2},
        {"repetition_penalty": 1.8},
        {"repetition_penalty": 1.3, "temperature": 1.7, "top_k": 20, "top_p": 0.8, "min_p": 0.05},
    ],
    ids=str,
)
def test_distribution_is_that_of_transformers(sample, settings):
    torch.manual_seed(0)
    logits = 1.5 * torch.randn(VOCAB)
    stages = {
        "repetition_penalty": RepetitionPenaltyLogitsProcessor,
        "temperature": TemperatureLogitsWarper,
        "top_k": TopKLogitsWarper,
        "top_p": TopPLogitsWarper,
        "min_p": MinPLogitsWarper,
    }
    expected = logits[None].clone()
    for name, value in settings.items():
        expected = stages[name](value)(torch.tensor([PROMPT + OUTPUT]), expected)
    assert_sampled_from(expected[0], sample, logits, **settings)


def test_presence_and_frequency_count_the_answer_only(sample):
    expected = torch.zeros(VOCAB)
    expected[[3, 4, 7]] = torch.tensor([-0.75, -1.25, -0.75])
    assert_sampled_from(expected, sample, torch.zeros(VOCAB), presence_penalty=0.5, frequency_penalty=0.25)


def test_greedy_rows_stay_greedy_beside_random_ones(sample):
    logits = torch.arange(VOCAB) / 100
    assert sample(logits, 2, temperature=[0, 1], uniform=0).tolist() == [VOCAB - 1, 0]


@pytest.mark.parametrize("uniform", [0, 1 - 2**-24])
def test_extreme_random_numbers_never_pick_a_dropped_token(sample, uniform):
    logits = torch.zeros(VOCAB)
    logits[20:22] = 1
    assert sample(logits, top_k=2, uniform=uniform).item() == (21 if uniform else 20)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_give_no_token(sample, poison, temperature):
    assert sample(torch.full((VOCAB,), poison), top_p=0.5, temperature=temperature).item() == NO_TOKEN
    one_bad = torch.zeros(VOCAB)
    one_bad[[3, 17]] = torch.tensor([50, poison])
    assert sample(one_bad, temperature=temperature).item() == (3 if poison == -torch.inf else NO_TOKEN)


def test_bias_and_mask_come_before_top_k(sample):
    logits = torch.randn(VOCAB, generator=torch.Generator().manual_seed(0))
    bias, forbidden = {0: 2.5, 7: -1.0, 49: 3.0, 33: 100.0}, [1, 8, 31, 32, 33, 48]
    expected = logits[None]
    for processor in (
        SequenceBiasLogitsProcessor({(token,): value for token, value in bias.items()}),
        SuppressTokensLogitsProcessor(forbidden),
        TopKLogitsWarper(30),
    ):
        expected = processor(torch.tensor([PROMPT]), expected)
    mask = sum(1 << token for token in range(VOCAB) if token not in forbidden).to_bytes(8, "little")
    assert_sampled_from(expected[0], sample, logits, bias=bias, mask=mask, top_k=30)
