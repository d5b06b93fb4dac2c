"""A new format is one codec and its checkpoint's description: these tests add one, and change nothing else."""

from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl
from safetensors.torch import save_file

from snugllm.checkpoint.shards import list_tensors
from snugllm.checkpoint.source import find_model
from snugllm.kernels.backend import Target
from snugllm.kernels.codecs import CODECS
from snugllm.kernels.codecs.matrix import Layout
from snugllm.kernels.experts.cpu_worker import Stacks, Worker
from snugllm.kernels.experts.fused import FusedExperts
from snugllm.kernels.experts.handoff import GUESSES, SIGNALS, Collect, Mailbox, Post
from snugllm.kernels.experts.route import Routing
from snugllm.kernels.matmul.linear import Linear
from snugllm.model.memory.arena import Arena
from snugllm.model.weights.loader import load, load_dummy
from snugllm.model.weights.matching import match
from snugllm.model.weights.parameters import Stack, Weights
from snugllm.planner.tiles import choose_tile
from snugllm.planner.tracer import LaunchRecorder
from snugllm.spec import formats
from snugllm.spec.placement import Cut
from snugllm.spec.quantisation import EVERY_MODULE, Quantisation, Scheme
from tests.support.gpus import A100, H100, MI300X
from tests.support.operations import TestLauncher, experts
from tests.support.parity import relative_error
from tests.support.toy_codec import TOY_FORMAT, ToyCodec, write_toy

HIDDEN = 80
WIDTH = 48
EXPERTS = 3


@pytest.fixture(autouse=True)
def toy_codec(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setitem(CODECS, "toy", ToyCodec())


def weights_in(weight_format):
    quantisation = Quantisation((Scheme(EVERY_MODULE, (weight_format,)),))
    return Weights(Arena(torch.device("cpu")), "float32", quantisation)


def load_checkpoint(weights, folder, shapes):
    """Fill the parameters from a checkpoint of random matrices, and return the weights that it stands for."""
    stored = {}
    decoded = {}
    for name, (rows, columns) in shapes.items():
        tensors, decoded[name] = write_toy(name, rows, columns)
        stored |= tensors
    save_file(stored, folder / "model.safetensors")
    load(match(weights.parameters, list_tensors(find_model(str(folder)))), None)
    return decoded


def toy_linear(folder, tokens):
    """Return a matmul by a rank's columns of two joined matrices, and its right result."""
    weights = weights_in(TOY_FORMAT)
    matrix = weights.matrix({"a": 37, "b": 20}, Cut(HIDDEN, range(32, HIDDEN)))
    decoded = load_checkpoint(weights, folder, {"a": (37, HIDDEN), "b": (20, HIDDEN)})
    x = torch.randn(tokens, HIDDEN - 32)
    return Linear(x, matrix), x @ torch.cat([decoded["a"], decoded["b"]])[:, 32:].T


def toy_experts(folder, tokens):
    """Return a layer of experts, and its right result."""
    weights = weights_in(TOY_FORMAT)
    stack = Stack(Cut.of(EXPERTS))
    gate_up = weights.stack(stack, {"gate{}": WIDTH, "up{}": WIDTH}, HIDDEN, [])
    down = weights.stack(stack, {"down{}": HIDDEN}, WIDTH, [])
    sides = {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
    decoded = load_checkpoint(weights, folder, {f"{name}{i}": sides[name] for name in sides for i in range(EXPERTS)})

    x = torch.randn(tokens, HIDDEN)
    shares, chosen = torch.rand(tokens, EXPERTS).topk(2)
    expected = torch.zeros_like(x)
    for expert in range(EXPERTS):
        hidden = torch.nn.functional.silu(x @ decoded[f"gate{expert}"].T) * (x @ decoded[f"up{expert}"].T)
        expected += hidden @ decoded[f"down{expert}"].T * (shares * (chosen == expert)).sum(1, keepdim=True)
    slot_of = torch.arange(EXPERTS, dtype=torch.int32)
    return FusedExperts(x, Routing(chosen.int(), shares), slot_of, gate_up, down), expected


def backend_for(operation, gpu):
    return next(backend for backend in operation.backends if not backend.refusal(operation, Target(gpu)))


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("make", [toy_linear, toy_experts])
@pytest.mark.parametrize(
    ("gpu", "name"), [(None, "torch"), pytest.param(H100, "triton", marks=pytest.mark.interpreter)], ids=["cpu", "gpu"]
)
def test_a_new_codec_is_loaded_and_multiplied(tmp_path, gpu, name, make, tokens):
    operation, expected = make(tmp_path, tokens)
    backend = backend_for(operation, gpu)
    assert backend.name == name
    out = operation.output()
    backend.run(operation, out, TestLauncher(lambda launch: next(iter(launch.tiles)), gpu))
    assert relative_error(out, expected) < 1e-5


def test_experts_without_a_native_decoder_are_a_case_of_their_own(tmp_path):
    toy, _ = toy_experts(tmp_path, tokens=1)
    plain = experts(torch.float32, tokens=1, count=EXPERTS, top_k=2, hidden=HIDDEN, width=WIDTH)
    assert backend_for(plain, None).name == "native"
    assert toy.case != plain.case


def test_the_cpus_worker_takes_a_codec_without_a_native_decoder(tmp_path):
    layer, expected = toy_experts(tmp_path, tokens=2)
    mailbox = Mailbox(
        signals=torch.zeros(SIGNALS, dtype=torch.int32),
        x=torch.empty_like(layer.x),
        slots=torch.empty_like(layer.routing.experts),
        weights=torch.empty_like(layer.routing.weights),
        out=torch.empty_like(expected),
        guesses=torch.full((1, GUESSES), -1, dtype=torch.int32),
    )
    stacks = [Stacks(layer.gate_up, layer.down)]
    worker = Worker(mailbox, stacks, torch.empty(Worker.scratch_bytes(mailbox, stacks), dtype=torch.uint8))
    worker.expect(1)
    Post(layer.x, layer.routing, layer.slot_of, layer=0, mailbox=mailbox).reference(None)
    out = torch.empty_like(expected)
    Collect(mailbox, tokens=2, total=None, device=out.device).reference(out)
    worker.close()
    assert relative_error(out, expected) < 1e-5


class BrokenCodec(ToyCodec):
    @staticmethod
    @triton.jit
    def decode_tile(
        values, scales, extras, row, first, dtype: tl.constexpr, LAYOUT: tl.constexpr, BLOCK_K: tl.constexpr
    ):
        tl.static_assert(False)


def test_a_change_to_a_codecs_triton_source_is_compiled_and_not_found_in_the_cache(tmp_path, monkeypatch):
    operation, _ = toy_linear(tmp_path, tokens=9)
    recorder = LaunchRecorder(H100, keep=True)
    operation.triton(operation.output(), recorder)
    (launch,) = recorder.launches.values()
    launch = replace(launch, tiles=[next(iter(launch.tiles))])
    assert choose_tile(launch, H100).shared_memory > 0
    monkeypatch.setitem(CODECS, "toy", BrokenCodec())
    assert "does not compile" in choose_tile(launch, H100).message


@pytest.mark.parametrize(
    "weight_format",
    [
        formats.PLAIN,
        formats.fp8((128, 128), "weight_scale"),
        formats.awq(32),
        formats.PACKED_NVFP4,
        formats.mxfp8("weight_scale"),
        *formats.GGUF_FORMATS.values(),
        TOY_FORMAT,
    ],
    ids=lambda each: each.kind,
)
def test_dummy_weights_are_centred_and_have_one_deviation_in_every_codec(weight_format):
    weights = weights_in(weight_format)
    matrix = weights.matrix({"a": 512}, 1024)
    load_dummy(weights.parameters)
    assert matrix.decoded().std() == pytest.approx(0.01, rel=0.25)
    # Weights that are off centre give every token the same hidden state, and so the same experts.
    assert matrix.decoded().mean() == pytest.approx(0, abs=0.0002)


def test_parameters_of_one_shape_and_type_differ_in_their_layouts():
    def description(weight_format):
        weights = weights_in(weight_format)
        weights.matrix({"a": 64}, 64)
        weights.plain(["norm.weight"], (64,), "norm")
        values = weights.parameters[0]
        assert weights.parameters[-1].layout is None
        assert (values.tensor.shape, values.tensor.dtype) == ((64, 32), torch.uint8)
        return values.layout

    assert len({description(TOY_FORMAT), description(TOY_FORMAT), description(formats.awq(32))}) == 2


@pytest.mark.parametrize(
    ("kind", "gpu", "flops"),
    [("plain", H100, 2), ("int4", H100, 2), ("toy", H100, 2), ("fp8", H100, 1), ("fp8", A100, 2), ("fp8", None, 2)],
)
def test_a_weight_costs_two_flops_or_one_on_fp8_instructions(kind, gpu, flops):
    assert Layout(kind, rows=10, columns=64).flops_per_token(gpu) == flops * 640


@pytest.mark.parametrize(("gpu", "expected"), [(H100, 0x80), (MI300X, 0)], ids=["fn", "fnuz"])
def test_negative_zero_is_loaded_as_zero_where_it_would_be_nan(tmp_path, gpu, expected):
    weights = weights_in(formats.fp8((1, formats.WHOLE), "weight_scale"))
    matrix = weights.matrix({"a": 1}, 2)
    stored = {"a.weight": torch.tensor([[-0.0, -1]]).to(torch.float8_e4m3fn), "a.weight_scale": torch.ones(1)}
    save_file(stored, tmp_path / "model.safetensors")
    load(match(weights.parameters, list_tensors(find_model(str(tmp_path)))), gpu)
    assert matrix.values.view(torch.uint8).tolist() == [[expected, 0xB8]]
