"""How a request's settings become the engine's."""

import msgspec
import numpy as np
import pytest
import torch

from snugllm.engine.runner.sampling import write_settings
from snugllm.kernels.sampling.settings import SampleSettings
from snugllm.spec.sampling import Sampling, SamplingParams
from snugllm.spec.step import Span, Step

VOCAB = 100
SETTINGS = {
    "temperature": 0.5,
    "top_k": 7,
    "top_p": 0.75,
    "min_p": 0.125,
    "repetition_penalty": 1.5,
    "presence_penalty": -1.0,
    "frequency_penalty": 0.25,
}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, Sampling(temperature=1.0)),
        (SETTINGS, Sampling(**SETTINGS)),
        ({"temperature": 1e-6}, Sampling(temperature=0.0)),
        ({"top_k": 1}, Sampling(temperature=0.0, top_k=1)),
        ({"top_k": -1}, Sampling(temperature=1.0)),
        ({"top_k": VOCAB}, Sampling(temperature=1.0)),
        ({"top_p": 0, "logprobs": 0, "logit_bias": {}}, Sampling(temperature=1.0, top_p=0.0, logprobs=0)),
    ],
    ids=str,
)
def test_defaults_are_filled_in_and_special_values_are_settled(given, expected):
    assert Sampling.of(SamplingParams(**given), VOCAB) == expected


def test_numpys_numbers_can_be_sent_to_the_engine():
    params = SamplingParams(top_k=np.int64(5), top_p=np.float32(0.5), logit_bias={np.int32(3): 2})
    sent = msgspec.msgpack.encode(Sampling.of(params, VOCAB))
    expected = Sampling(temperature=1.0, top_k=5, top_p=0.5, logit_bias={3: 2.0})
    assert msgspec.msgpack.decode(sent, type=Sampling) == expected


def test_each_setting_reaches_the_samplers_column_of_its_name():
    span = Span(request_id=0, slot=0, start=0, tokens=[0], pages=[0], sampling=Sampling(**SETTINGS), samples=True)
    row = SampleSettings(*write_settings(Step([span]), torch.zeros(1, 8, dtype=torch.float64))[0].tolist())._asdict()
    assert 0 <= row.pop("uniform") < 1
    assert row == SETTINGS
