"""Published configs, where a folder `../shared/data/configs` holds them."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

from snugllm import BadInputError
from snugllm.checkpoint.source import find_model
from snugllm.model.families import read_model
from snugllm.model.memory.arena import Arena
from snugllm.model.program import Program
from snugllm.spec.limits import Limits
from tests.support.checkpoints import spec_of

CONFIGS = Path(__file__).parents[3] / "shared" / "data" / "configs"

pytestmark = pytest.mark.skipif(not CONFIGS.is_dir(), reason="needs the published configs")


def read(name, **overrides):
    return read_model(find_model(str(CONFIGS / f"{name}.json")).config(overrides))


@pytest.mark.parametrize(
    ("name", "gigabytes"),
    [
        ("DeepSeek-V2-Lite", 2 * 15.7),
        ("DeepSeek-V3.1", 673),
        ("GLM-4.5-Air", 2 * 106.85),
        ("GLM-4.7-FP8", 354.9),
        ("GLM-4.7-Flash", 2 * 29.94),
        ("Kimi-K2-Instruct", 1029),
        ("Kimi-K2-int4", 594),
        ("Kimi-K2.5", 594),
        ("Mixtral-8x7B-v0.1", 2 * 46.7),
        ("Qwen3-30B-A3B-FP8", 31.2),
    ],
)
def test_weights_take_their_published_size(name, gigabytes):
    arena = Arena(torch.device("meta"))
    Program(read(name), Limits(16, 1, 1, 16), arena)
    assert arena.taken["weights"] == pytest.approx(gigabytes * 1e9, rel=0.003)


@pytest.mark.parametrize(
    "name", ["DeepSeek-V2-Lite", "DeepSeek-V3", "GLM-4.5-Air", "GLM-4.7-Flash", "Mixtral-8x7B-v0.1"]
)
def test_they_read_the_same_once_transformers_has_respelt_them(name):
    respelt = AutoConfig.for_model(**json.loads((CONFIGS / f"{name}.json").read_text()))
    assert spec_of(respelt) == read(name)


@pytest.mark.parametrize("overrides", [{"num_hidden_layers": 3}, {"text_config": {"num_hidden_layers": 3}}])
def test_overrides_reach_the_text_model(overrides):
    assert len(read("Kimi-K2.5", **overrides).layers) == 3


@pytest.mark.parametrize(("name", "cause"), [("Kimi-K3", "kimi_k3"), ("gpt-oss-20b", "gpt_oss")])
def test_other_families_are_refused_by_name(name, cause):
    with pytest.raises(BadInputError, match=cause):
        read(name)
