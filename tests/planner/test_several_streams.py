"""The plan counts compressed keys at their true size, and finds a place for a table of n-grams."""

from dataclasses import replace

import pytest
import torch

from snugllm import LLM
from snugllm.checkpoint.config import Config
from snugllm.cli.tune.rehearsal import rehearse
from snugllm.model.families import read_model
from snugllm.planner import search
from snugllm.planner.planner import plan_memory
from snugllm.spec.machine import Machine
from snugllm.spec.options import Options
from snugllm.spec.sizes import GIB
from tests.support.checkpoints import SMALL, save_random
from tests.support.gpus import H100
from tests.support.parity import assert_matches, exercise
from tests.support.real_sizes import REAL_SIZE

MACHINE = Machine(H100, 256 * GIB)


def plan(name, machine=MACHINE, options=None, **changes):
    model = read_model(Config(REAL_SIZE[name], name).overridden({"num_hidden_layers": 4, **changes}))
    return plan_memory(name, model, machine, Options(max_model_len=8192, kv_cache_tokens=8192, **options or {}))


def test_a_group_of_tokens_has_one_key():
    """Of the first four layers, one has groups of 4 and an indexer, and one has groups of 128."""
    assert plan("DeepSeek-V4-Flash").device.items["kv_cache"] == 2 * (8192 // 4 * (512 + 128) + 8192 // 128 * 512)


def test_a_table_that_fits_stays_on_the_gpu():
    made = plan("Qwen3.8-Flash-Next", ngram_vocab_size_base=1_000_000)
    assert made.fits
    assert "ngram_table" not in made.host.items


@pytest.mark.parametrize("rows", [12_000_000, 20_000_000], ids=["in-place-of-experts", "larger-than-the-gpu"])
def test_a_table_leaves_the_gpu_before_any_expert_does(rows):
    made = plan("Qwen3.8-Flash-Next", ngram_vocab_size_base=rows)
    assert made.fits
    assert made.placement.offload is None
    assert made.host.items["ngram_table"] == pytest.approx(16 * rows * 160 * 2, rel=1e-4)
    assert made.reads.device < 3 * GIB


def test_ranks_share_one_copy_of_a_table_in_ram():
    made = plan("Qwen3.8-Flash-Next", options={"tensor_parallel_size": 2}, ngram_vocab_size_base=40_000_000)
    assert made.host.items["ngram_table"] == pytest.approx(16 * 40_000_000 * 160 * 2, rel=1e-4)


def test_a_gpu_that_cannot_read_ram_must_hold_the_table():
    assert not plan("Qwen3.8-Flash-Next", replace(MACHINE, pins_memory=False)).fits


@pytest.mark.gpu
def test_a_rehearsal_for_tuning_reads_a_table_in_ram(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "_merits", lambda arrangement: arrangement.placement.tables_in_ram)
    folder = save_random(SMALL["qwen4_exp"], tmp_path)
    with LLM(folder, skip_tokenizer_init=True, max_num_batched_tokens=24, max_num_seqs=6, kv_cache_tokens=1024) as llm:
        made = llm.plan
    assert made.placement.tables_in_ram
    with torch.inference_mode():
        assert rehearse(made, 0, torch.device("cuda"))


@pytest.mark.gpu
def test_graphs_read_a_table_in_ram(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "_merits", lambda arrangement: arrangement.placement.tables_in_ram)
    folder = save_random(SMALL["qwen4_exp"], tmp_path)
    with LLM(folder, skip_tokenizer_init=True, max_num_batched_tokens=24, max_num_seqs=6, kv_cache_tokens=1024) as llm:
        assert llm.plan.host.items["ngram_table"] > 0
        run = exercise(llm, [1, 17, 75], new_tokens=20)
        assert llm.engine.runner.replays > 0
    assert_matches(folder, "float32", *run)
