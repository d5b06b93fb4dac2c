"""Kernels in Triton's interpreter, whose bfloat16 arithmetic is wrong: float16 stands in for it."""

import copy
import random
import re
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from snugllm.kernels.experts import handoff
from snugllm.kernels.experts.route import Route, Routing
from snugllm.kernels.fp8 import FP8, narrow, saturated, widen
from snugllm.spec.routing import RouterSpec
from snugllm.spec.step import NO_TOKEN
from tests.support.batches import ragged_by_reference
from tests.support.gpus import A100, H100, MI300X, RTX_4090
from tests.support.grouped import grouped_error
from tests.support.latent import latent_error
from tests.support.operations import (
    BLOCK_CASES,
    CASES,
    FP8_ACTIVATIONS,
    TOLERANCE,
    TestLauncher,
    assert_agrees,
    sample,
)

pytestmark = pytest.mark.interpreter


def best(gpu=H100):
    return TestLauncher(lambda launch: next(iter(launch.tiles)), replace(gpu, multiprocessors=8))


def smallest():
    return TestLauncher(lambda launch: list(launch.tiles)[-1], replace(A100, multiprocessors=8))


both_ways = pytest.mark.parametrize(("dtype", "launcher"), [(torch.float16, best), (torch.float32, smallest)])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def fp8_rounds_as_hardware_does(monkeypatch):
    """The interpreter loses the carry when it rounds a mantissa up."""
    convert, types = interpreter._convert_float, {"fp8e4nv": FP8, "fp8e4b8": torch.float8_e4m3fnuz}

    def corrected(data, source, target, rounding):
        if source.name == "fp32" and target.name in types:
            return torch.from_numpy(data.copy()).to(types[target.name]).view(torch.uint8).numpy()
        return convert(data, source, target, rounding)

    monkeypatch.setattr(interpreter, "_convert_float", corrected)


@both_ways
@pytest.mark.parametrize("case", CASES)
def test_kernel_agrees_with_its_reference(case, dtype, launcher):
    assert_agrees(CASES[case](dtype), launcher(), dtype)


def by_cost(case):
    """Every codec's decoders run by default, and every kernel does for some codecs. The matrix has the rest."""
    is_sampled = re.match("(linear|vector)-(?!decoded)|experts-(nvfp4|q4_k)-1|.*-(mxfp4|q5_0)|embed-iq2_s", case)
    return pytest.param(case, marks=() if is_sampled else pytest.mark.matrix)


@both_ways
@pytest.mark.parametrize("case", [by_cost(case) for case in BLOCK_CASES])
def test_kernel_agrees_on_a_matrix_in_blocks(case, dtype, launcher):
    assert_agrees(BLOCK_CASES[case](dtype), launcher(), dtype)


@pytest.mark.parametrize(
    "case", [case for case in CASES if re.match("(linear|vector|experts)-(?!few|many)|decode-12|prefill-6", case)]
)
def test_kernel_agrees_on_a_tile_that_tuning_may_choose(case):
    rng = random.Random(case)

    def choose(launch):
        return next(iter(launch.tiles)) | {name: rng.choice(values) for name, values in launch.choices.items()}

    gpu = replace(rng.choice([A100, RTX_4090]), multiprocessors=8)
    assert_agrees(CASES[case](torch.float16), TestLauncher(choose, gpu), torch.float16)


@pytest.mark.parametrize("case", ["linear-fp8-block", "experts-fp8-channel", "decode-fp8"])
@pytest.mark.parametrize("gpu", [A100, MI300X], ids=lambda gpu: gpu.arch)
def test_fp8_where_the_gpu_has_none_or_another(case, gpu):
    launcher = best(gpu)
    assert_agrees(CASES[case](torch.float16), launcher, torch.float16)
    assert launcher.quantised_activations == (gpu is MI300X and case != "decode-fp8")


@pytest.mark.filterwarnings("ignore:All-NaN slice")  # of the unwritten end of a page
@both_ways
@pytest.mark.parametrize(
    ("heads", "spans", "options"),
    [
        (1, [(0, 1), (300, 1), (33, 3)], {}),
        (35, [(70, 1)], {"cache_dtype": FP8}),
        (2, [(5, 1), (0, 17), (100, 20), (10, 140)], {"chunk_pages": 3}),
        (1, [(20, 2), (290, 33)], {"chunk_pages": 16, "cache_dtype": FP8, "kind": "fp8-small-block"}),
        (2, [(5, 1), (0, 17), (100, 20), (0, 40), (10, 140)], {"chunk_pages": 3, "libraries": ragged_by_reference(1)}),
        (2, [(5, 3), (0, 64), (0, 17), (70, 32), (9, 171)], {"chunk_pages": 3, "libraries": ragged_by_reference(32)}),
    ],
    ids=["absorbed", "many-heads", "chunks", "fp8", "after-whole-spans", "after-multiples"],
)
def test_latent_attention_agrees_with_its_definition(dtype, launcher, heads, spans, options):
    launcher = launcher()
    error = latent_error(launcher.run, dtype, heads, (40, 10, 6, 18), spans, **options)
    assert error < (FP8_ACTIVATIONS if launcher.quantised_activations else TOLERANCE[dtype])


@both_ways
def test_grouped_attention_goes_on_from_a_librarys_ragged_part(dtype, launcher):
    spans = [(20, 1), (40, 3), (0, 17), (0, 32), (1100, 40), (0, 45)]
    assert grouped_error(launcher().run, dtype, 2, 1, 24, spans, ragged_by_reference(32)) < TOLERANCE[dtype]


def mailbox():
    signals = torch.zeros(handoff.SIGNALS, dtype=torch.int32)
    signals[handoff.DONE] = 1
    rows = (torch.ones(4, 1100), torch.ones(4, 3).int(), torch.ones(4, 3), torch.randn(4, 1100))
    return handoff.Mailbox(signals, *rows, guesses=torch.full((2, handoff.GUESSES), -1).int())


def test_a_guess_names_the_slots_of_the_first_tokens_experts():
    routing = Routing(torch.tensor([[3, 1, 0], [2, 2, 2]]).int(), torch.rand(2, 3))
    for compute in (lambda guess: guess.triton(None, best()), lambda guess: guess.reference(None)):
        guesses = mailbox().guesses
        compute(handoff.Guess(routing, torch.tensor([2, -1, 0, 1]).int(), guesses[1]))
        assert guesses[:, :4].tolist() == [[-1] * 4, [1, -1, 2, -1]]


def test_posting_agrees_with_its_reference():
    routing, slots = Routing(torch.randint(5, (3, 3)).int(), torch.rand(3, 3)), torch.tensor([2, -1, 0, 1, -1]).int()
    routing.experts[1] = -1  # This token is padding.
    uses = torch.ones(5, dtype=torch.int32)
    ours = handoff.Post(torch.randn(3, 1100), routing, slots, 6, mailbox(), uses)
    theirs = copy.deepcopy(ours)
    ours.triton(None, best())
    theirs.reference(None)
    assert all(map(torch.equal, ours.mailbox, theirs.mailbox))
    assert torch.equal(uses, theirs.uses)
    assert uses.sum() == 5 + 2 * 3


@pytest.mark.parametrize("total", [None, torch.ones(3, 1100)], ids=["alone", "added"])
def test_collecting_agrees_with_its_reference(total):
    assert_agrees(handoff.Collect(mailbox(), 3, total, torch.device("cpu")), best(), torch.float32)


def test_the_gpu_gives_up_on_a_worker_that_never_answers(monkeypatch):
    monkeypatch.setattr(handoff, "MOST_POLLS", 5)
    box = mailbox()
    box.signals.zero_()
    operation = handoff.Collect(box, 1, None, torch.device("cpu"))
    operation.triton(operation.output(), best())
    assert box.signals[handoff.STALLED] == 1


@triton.jit
def _convert(narrowed, widened, floats, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    stored = narrow(tl.load(floats + index), tl.uint8)
    tl.store(narrowed + index, stored)
    tl.store(widened + index, widen(stored, tl.float32))


def test_fp8_in_software_is_torchs_for_every_float16():
    floats = torch.arange(2**16).to(torch.int16).view(torch.float16).float().nan_to_num()
    narrowed, widened = torch.empty(2**16, dtype=torch.uint8), torch.empty(2**16)
    _convert[(1,)](narrowed, widened, floats, 2**16)
    assert torch.equal(narrowed, saturated(floats, FP8).view(torch.uint8))
    assert torch.equal(widened, saturated(floats, FP8).float())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize(
    "settings", [{}, {"scoring": "sigmoid", "groups": 3, "top_groups": 2}], ids=["softmax", "groups"]
)
def test_routing_stays_in_range_when_activations_overflow(poison, settings):
    operation = Route(torch.full((1, 6), poison), RouterSpec(3, True, **settings))
    assert best().run(operation).experts.tolist() == [[0, 1, 2]]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_finite_give_no_token(poison):
    operation = sample(None, 50, [{"top_p": 0.5}, {"temperature": 0}], {})
    operation.logits.fill_(poison)
    assert best().run(operation).tolist() == [NO_TOKEN, NO_TOKEN]


def test_extreme_random_numbers_never_draw_a_dropped_token():
    operation = sample(None, 4100, [{"top_k": 2, "uniform": uniform} for uniform in (0, 1 - 2**-24)], {})
    operation.logits[:, [2050, 3000]] = 20
    assert best().run(operation).tolist() == [2050, 3000]


@pytest.mark.parametrize("tied", [[3, 200], [3, 77, 78, 200], range(256)], ids=["within", "at-the-edge", "all"])
def test_of_many_experts_that_tie_the_first_are_chosen(tied):
    logits = torch.rand(1, 256)
    logits[0, 9] = 3
    logits[0, list(tied)] = 2
    routing = best().run(Route(logits, RouterSpec(3, renormalise=True)))
    assert routing.experts.tolist() == logits.argsort(descending=True, stable=True)[:, :3].tolist()
