"""As many layers of the largest models as one GPU holds, with all their experts, against the CPU and the plan.

Nothing else may be using the card, and each test takes most of the host's RAM too.
"""

import json
from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from itertools import count

import pytest
import torch
import triton

from snugllm import LLM, SamplingParams
from snugllm.checkpoint.config import Config
from snugllm.engine.startup import building
from snugllm.engine.startup.probe import probe
from snugllm.model.families import read_model
from snugllm.planner.planner import plan_memory
from snugllm.spec.options import Options
from tests.support.parity import generate, random_prompts
from tests.support.real_sizes import REAL_SIZE

pytestmark = pytest.mark.gpu

CHEAP = {"load_format": "dummy", "skip_tokenizer_init": True}
ON_GPU = {"device": "cuda", "max_model_len": 32768, "max_num_seqs": 64, "max_snapshots": 4, "kv_cache_tokens": 65536}
ON_CPU = {"device": "cpu", "dtype": "float32", "max_model_len": 512, "max_num_seqs": 2, "kv_cache_tokens": 1024}
SHORT_CHOICE = {"index_topk": 64}  # The CPU would take minutes over a prompt that exceeds the published one.
HEAVY = SamplingParams(top_k=50, top_p=0.9, repetition_penalty=1.2, logprobs=20, max_tokens=3, ignore_eos=True)
FORCED = SamplingParams(allowed_token_ids=[7], max_tokens=5, ignore_eos=True)


def most_layers(name, *sides):
    """Return the most layers that fit on each side, with all their experts in its own memory."""

    def fits(layers, side):
        options = Options.parse(**CHEAP, **side)
        model = read_model(Config(REAL_SIZE[name], name).overridden({"num_hidden_layers": layers}))
        plan = plan_memory(name, model, probe(options), options)
        return plan.fits and not plan.placement.offload

    return next(layers for layers in count(5) if not all(fits(layers, side) for side in sides)) - 1


def load(name, folder, layers, side, **changes):
    (folder / "config.json").write_text(json.dumps(REAL_SIZE[name]))
    return LLM(folder, hf_overrides={"num_hidden_layers": layers, **changes}, **CHEAP, **side)


@pytest.mark.parametrize("name", ["Kimi-K3", "DeepSeek-V3.2", "GLM-5.3-FP8"])
def test_the_worst_load_compiles_nothing_and_stays_within_the_plan(name, tmp_path, monkeypatch):
    with load(name, tmp_path, most_layers(name, ON_GPU), ON_GPU) as llm:
        compiled = []
        monkeypatch.setattr(triton.knobs.compilation, "listener", lambda **event: compiled.append(event))
        torch.cuda.reset_peak_memory_stats()
        resident = torch.cuda.memory_allocated()
        for lengths in ([2] * 63 + [32765], [2500] * 30, [16] * 64, [17] * 64, [511], [1]):
            generate(llm, random_prompts(lengths, 1000, seed=len(lengths)), HEAVY)
        free, total = torch.cuda.mem_get_info()
        ledger = llm.plan.device
        print(f"{name}, {len(llm.plan.model.layers)} layers: {total - free:,} bytes of {ledger.total:,} planned")
        assert not compiled
        assert torch.cuda.max_memory_allocated() - resident <= ledger.items["workspace"]
        assert total - free <= ledger.total


@contextmanager
def intercepting(llm, intercept):
    """Pass each block's call through `intercept(block, batch, x)`, with no graph or recording in the way."""
    blocks = llm.engine.runner.program.decoder.blocks
    own = [each.block for each in blocks]
    llm.engine.runner.close()
    for each in blocks:
        each.block = partial(intercept, each.block)
    with llm.engine.runner.watching(lambda *_: None):
        yield
    for each, block in zip(blocks, own, strict=True):
        each.block = block


def logits_of(llm, prompts):
    rows = []
    with llm.watch_logits(lambda _request, _position, logits: rows.append(logits)):
        generate(llm, prompts, FORCED)
    return torch.stack(rows)


def row_errors(actual, expected):
    return (actual.float() - expected).norm(dim=1) / expected.norm(dim=1)


@pytest.mark.parametrize(("name", "tolerance"), [("Kimi-K3", 2e-2), ("DeepSeek-V3.2", 0.12), ("GLM-5.3-FP8", 0.12)])
def test_each_block_and_the_logits_match_the_cpu(name, tolerance, tmp_path, monkeypatch):
    """A block has several kernels in a row, so it may err twice as much as one, whose activations may be in fp8.

    Random weights leave some blocks little say in the logits. So each block on the CPU also gets the GPU's input.
    """
    layers = most_layers(name, ON_GPU, ON_CPU)
    first, second = random_prompts([64, 192], 1000)
    calls = []
    errors = defaultdict(list)

    def record(block, batch, x):
        out = block(batch, x)
        calls.append((x.cpu(), out.cpu()))
        return out

    def check(block, batch, x):
        theirs, their_out = (each[: len(x)] for each in calls.pop(0))
        errors["the stream", batch.bucket.has_prompts].append(row_errors(theirs, x).median())
        errors[type(block).__name__, batch.bucket.has_prompts].append(
            row_errors(their_out, block(batch, theirs.float()))[len(x) // 2 :].median()
        )
        return their_out.float()

    def copy_weights(parameters):
        for ours, theirs in zip(parameters, gpu.engine.runner.program.weights.parameters, strict=True):
            ours.tensor.view(torch.uint8)[..., ::4096].zero_()  # All cores map its pages, where a copy has one.
            ours.tensor.copy_(theirs.tensor.to(ours.tensor.dtype))

    with load(name, tmp_path, layers, ON_GPU, **SHORT_CHOICE) as gpu:
        monkeypatch.setattr(building, "load_dummy", copy_weights)
        with load(name, tmp_path, layers, ON_CPU, **SHORT_CHOICE) as cpu:
            errors["the logits", False].append(row_errors(logits_of(gpu, [first]), logits_of(cpu, [first])).median())
            with intercepting(gpu, record):
                logits_of(gpu, [second])
            with intercepting(cpu, check):
                logits_of(cpu, [second])
    worst = {part: round(float(torch.stack(each).max()), 4) for part, each in errors.items()}
    print(f"{name}, {layers} layers: {worst}")
    assert not calls
    assert all(error < tolerance for error in worst.values())
