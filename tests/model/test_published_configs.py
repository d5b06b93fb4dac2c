"""Published models are read at their real size.

The publishers' own config files are not part of the project. The tests that need them run only where a folder
`../shared/data/configs` holds them.
"""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

from snugllm import BadInputError
from snugllm.checkpoint.source import find_model
from snugllm.model.builder import Builder
from snugllm.model.families import read_model
from snugllm.model.memory.arena import Arena
from snugllm.model.program import Program
from snugllm.spec.limits import Limits
from tests.support.checkpoints import spec_of
from tests.support.real_sizes import REAL_SIZE, save_real_size

CONFIGS = Path(__file__).parents[3] / "shared" / "data" / "configs"

needs_the_files = pytest.mark.skipif(not CONFIGS.is_dir(), reason="needs the publishers' config files")

GIGABYTES = {
    "DeepSeek-V2-Lite": 2 * 15.7,
    "DeepSeek-V3": 673,
    "DeepSeek-V3.1": 673,
    "DeepSeek-V4-Flash": 4.25 / 8 * 277.03 + 5.86 + 2 * 1.42 + 4 * 0.034,  # The streams' mixers are in float32.
    "DeepSeek-V4-Pro": 4.25 / 8 * 1547.4 + 22.7 + 2 * 2.82 + 4 * 0.084,
    "gemma-4-26B-A4B": 2 * 25.23,  # without its vision tower
    "Gemma-4-26B-A4B-NVFP4": 2 * 2.39 + 4.5 / 8 * 22.84 + 0.065,  # Each row of an expert holds its global scale.
    "GLM-4.5-Air": 2 * 106.85,
    "GLM-4.7-FP8": 354.9,
    "GLM-4.7-Flash": 2 * 29.94,
    "GLM-5.3-Flash": 307.02 + 2 * 6.27 + 4 * 0.035,
    "gpt-oss-20b": 13.76,
    "gpt-oss-120b": 65.25,
    "Kimi-K2-Instruct": 1029,
    "Kimi-K2-int4": 594,
    "Kimi-K2.5": 594,
    "Kimi-K3": 1561,
    "MiniMax-M2.7": 230.1,
    "Mixtral-8x7B-v0.1": 2 * 46.7,
    "Qwen3-30B-A3B-FP8": 31.2,
    "Qwen3.5-27B": 2 * 26.9,  # These are without their vision towers and draft layers.
    "Qwen3.5-35B-A3B": 2 * 34.66,
    "Qwen3.8-Flash-Next": 2 * 176.94,
}


def read(path, **overrides):
    return read_model(find_model(str(path)).config(overrides))


def gigabytes_of_weights(path):
    arena = Arena(torch.device("meta"))
    model = read(path)
    model = replace(model, quantisation=replace(model.quantisation, renamed=model.renamed))  # as start-up does
    Program(Builder(model, Limits(16, 1, 1, 16), arena))
    return arena.taken["weights"] / 1e9


@pytest.mark.parametrize("name", [name for name in GIGABYTES if name in REAL_SIZE])
def test_weights_take_their_published_size(tmp_path, name):
    assert gigabytes_of_weights(save_real_size(name, tmp_path)) == pytest.approx(GIGABYTES[name], rel=0.003)


@needs_the_files
@pytest.mark.parametrize("name", GIGABYTES)
def test_the_publishers_files_give_those_sizes_too(name):
    assert gigabytes_of_weights(CONFIGS / f"{name}.json") == pytest.approx(GIGABYTES[name], rel=0.003)


@needs_the_files
@pytest.mark.parametrize(
    "name",
    [
        *("DeepSeek-V2-Lite", "DeepSeek-V3", "DeepSeek-V4-Flash", "DeepSeek-V4-Pro"),
        *("GLM-4.5-Air", "GLM-4.7-Flash", "GLM-5.3-Flash", "Mixtral-8x7B-v0.1", "Qwen3.8-Flash-Next"),
    ],
)
def test_they_read_the_same_once_transformers_has_respelt_them(name):
    file = CONFIGS / f"{name}.json"
    respelt = AutoConfig.for_model(**json.loads(file.read_text()))
    assert spec_of(respelt) == read(file)


@pytest.mark.parametrize("overrides", [{"num_hidden_layers": 3}, {"text_config": {"num_hidden_layers": 3}}])
def test_overrides_reach_the_text_model(tmp_path, overrides):
    assert len(read(save_real_size("Kimi-K2.5", tmp_path), **overrides).layers) == 3


@needs_the_files
def test_other_families_are_refused_by_name():
    with pytest.raises(BadInputError, match="nemotron_h"):
        read(CONFIGS / "Nemotron-3-Nano-30B-A3B-BF16.json")
