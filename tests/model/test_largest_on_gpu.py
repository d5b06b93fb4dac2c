"""As many layers of the largest models as one GPU holds, with all their experts, against the CPU and the plan.

Nothing else may be using the card, and each test takes most of the host's RAM too.
"""

import json
import statistics
from collections import defaultdict, deque
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count

import pytest
import torch
import triton

from snugllm import LLM, SamplingParams
from snugllm.checkpoint.config import Config
from snugllm.engine.startup import building
from snugllm.engine.startup.probe import probe
from snugllm.kernels.experts.route import Route
from snugllm.kernels.indexer.top_k import ChooseKeys
from snugllm.model.families import read_model
from snugllm.planner.planner import plan_memory
from snugllm.spec.options import Options
from tests.support.parity import generate, random_prompts, relative_error
from tests.support.real_sizes import REAL_SIZE
from tests.support.workspace import watch_workspace

pytestmark = pytest.mark.gpu

CHEAP = {"load_format": "dummy", "skip_tokenizer_init": True}
ON_GPU = {"device": "cuda", "max_model_len": 32768, "max_num_seqs": 64, "max_snapshots": 4, "kv_cache_tokens": 65536}
ON_CPU = {"device": "cpu", "dtype": "float32", "max_model_len": 528, "max_num_seqs": 2, "kv_cache_tokens": 65536}
OTHER_SIDE = 8 * 2**30  # of RAM
# The CPU would take minutes over a prompt that exceeds the published choice of keys.
SHORT_CHOICE = {"index_topk": 64, "indexer_budget": 64}
SMALL_TABLE = {"ngram_vocab_size_base": 200_000}
FLASH = ("DeepSeek-V4-Flash", "GLM-5.3-Flash", "Qwen3.8-Flash-Next")
HEAVY = SamplingParams(top_k=50, top_p=0.9, repetition_penalty=1.2, logprobs=20, max_tokens=3, ignore_eos=True)
FORCED = SamplingParams(allowed_token_ids=[7], max_tokens=5, ignore_eos=True)


def most_layers(name, *sides):
    """Return the most layers that fit on each side, with all their experts in its own memory. Flash models take 8."""
    if name in FLASH:
        return 8

    def fits(layers, side):
        options = Options.parse(**CHEAP, **side)
        model = read_model(Config(REAL_SIZE[name], name).overridden({"num_hidden_layers": layers}))
        machine = probe(options)
        plan = plan_memory(name, model, replace(machine, host_memory=machine.host_memory - OTHER_SIDE), options)
        return plan.fits and not plan.placement.offload

    return next(layers for layers in count(5) if not all(fits(layers, side) for side in sides)) - 1


def load(name, folder, layers, side, **changes):
    (folder / "config.json").write_text(json.dumps(REAL_SIZE[name]))
    return LLM(folder, hf_overrides={"num_hidden_layers": layers, **SMALL_TABLE, **changes}, **CHEAP, **side)


@pytest.mark.parametrize("name", ["Kimi-K3", "DeepSeek-V3.2", "GLM-5.3-FP8", *FLASH])
def test_the_worst_load_compiles_nothing_and_stays_within_the_plan(name, tmp_path, monkeypatch):
    with load(name, tmp_path, most_layers(name, ON_GPU), ON_GPU) as llm:
        compiled = []
        monkeypatch.setattr(triton.knobs.compilation, "listener", lambda **event: compiled.append(event))
        workspace = watch_workspace()
        for lengths in ([2] * 63 + [32765], [2500] * 30, [16] * 64, [17] * 64, [511], [1]):
            generate(llm, random_prompts(lengths, 1000, seed=len(lengths)), HEAVY)
        free, total = torch.cuda.mem_get_info()
        ledger = llm.plan.device
        print(f"{name}, {len(llm.plan.model.layers)} layers: {total - free:,} bytes of {ledger.total:,} planned")
        assert not compiled
        assert workspace() <= ledger.items["workspace"]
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


def worst_row(actual, expected):
    return float(((actual.float() - expected).norm(dim=1) / expected.norm(dim=1)).max())


class Comparison:
    """The CPU computes each block from the GPU's input, and with the GPU's choices of experts and keys.

    Rounding flips a few of those, and each flip changes a token's result by far more than the rounding did.
    """

    def __init__(self):
        self.errors = defaultdict(float)
        self.agreements = defaultdict(list)
        self.calls = deque()
        self._choices = deque()

    def record(self, block, batch, x):
        def run(operation):
            out = batch.run(operation)
            if choice := self._choice(operation, out, len(x)):
                self._choices.append([each.to("cpu", copy=True) for each in choice])
            return out

        out = block(replace(batch, run=run), x)
        self.calls.append((x.to("cpu", copy=True), out.to("cpu", copy=True)))
        return out

    def check(self, block, batch, x):
        def run(operation):
            out = batch.run(operation)
            if ours := self._choice(operation, out, len(x)):
                theirs = self._choices.popleft()
                shared = (ours[0][:, :, None] == theirs[0][:, None]).any(2)[len(x) // 2 :]  # These rows are full.
                self.agreements[type(operation).__name__].append(float(shared.float().mean()))
                for own, other in zip(ours, theirs, strict=True):
                    own.copy_(other)
            return out

        their_x, their_out = self.calls.popleft()
        out = block(replace(batch, run=run), their_x.float())
        for part, error in (("Stream", worst_row(their_x, x)), (type(block).__name__, worst_row(their_out, out))):
            self.errors[part] = max(self.errors[part], error)
        return their_out.float()

    @staticmethod
    def _choice(operation, out, tokens):
        if isinstance(operation, ChooseKeys):
            return [out[:tokens, : None if operation.tails is None else -1]]
        return list(out) if isinstance(operation, Route) else None


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [("Kimi-K3", 2e-2), ("DeepSeek-V3.2", 0.12), ("GLM-5.3-FP8", 0.12), *zip(FLASH, (0.12, 0.12, 2e-2), strict=True)],
)
def test_each_block_and_the_logits_match_the_cpu(name, tolerance, tmp_path, monkeypatch):
    """A block has several kernels in a row, so it may err twice as much as one, whose activations may be in fp8."""
    layers = most_layers(name, ON_GPU, ON_CPU)
    lengths = [300, 512] if name == "DeepSeek-V4-Flash" else [96, 128]  # Its choice counts groups, and some are long.
    first, second = random_prompts(lengths, 1000)  # The second fills a bucket, so both sides have the same rows.
    comparison = Comparison()

    def copy_weights(parameters):
        for ours, theirs in zip(parameters, gpu.engine.runner.program.weights.parameters, strict=True):
            ours.tensor.view(-1).view(torch.uint8)[::4096].zero_()  # All cores map its pages, where a copy has one.
            ours.tensor.copy_(theirs.tensor.to(ours.tensor.dtype))

    with load(name, tmp_path, layers, ON_GPU, **SHORT_CHOICE) as gpu:
        monkeypatch.setattr(building, "load_dummy", copy_weights)
        with load(name, tmp_path, layers, ON_CPU, **SHORT_CHOICE) as cpu:
            logits_error = relative_error(logits_of(gpu, [first]), logits_of(cpu, [first]))
            with intercepting(gpu, comparison.record):
                logits_of(gpu, [second])
            with intercepting(cpu, comparison.check):
                logits_of(cpu, [second])
    agreements = {choice: statistics.mean(each) for choice, each in comparison.agreements.items()}
    print(f"{name}, {layers} layers: logits {logits_error:.4f}, blocks {dict(comparison.errors)}, choices {agreements}")
    assert not comparison.calls
    assert all(error < tolerance for error in comparison.errors.values())
    assert all(share > 1 - tolerance for share in agreements.values())
    assert logits_error < 0.12  # Here the choices are each side's own.
