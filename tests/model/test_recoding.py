"""One stored tensor may become all of a codec's: GGUF's blocks are unpacked, and 16-bit weights quantised to fp8."""

import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams

from snugllm import BadInputError
from snugllm.checkpoint.stored import StoredTensor
from snugllm.model.memory.arena import Arena
from snugllm.model.weights import loader
from snugllm.model.weights.matching import match
from snugllm.model.weights.parameters import Stack, Weights
from snugllm.spec.formats import GGUF_FORMATS
from snugllm.spec.placement import Cut
from snugllm.spec.quantisation import Quantisation
from tests.support.blocks import decode_blocks, random_blocks

ROWS, COLUMNS, ENTRIES = 10, 768, 3


class Checkpoint:
    """It has a file for each tensor, and keeps what another library says that each holds."""

    def __init__(self, folder):
        self.folder = folder
        self.stored = {}
        self.decoded = {}

    def add(self, name, dtype, shape=(ROWS, COLUMNS)):
        if dtype == "BF16":
            self.put(name, dtype, torch.randn(shape, dtype=torch.bfloat16))
            return
        blocks = random_blocks(dtype.lower(), torch.Size(shape[:-1]).numel(), shape[-1], deviation=0.1)
        self.put(name, dtype, decode_blocks(dtype.lower(), blocks).view(shape), blocks)

    def put(self, name, dtype, weights, blocks=None):
        raw = weights.view(torch.uint8) if blocks is None else blocks
        raw.numpy().tofile(self.folder / name)
        self.stored[name] = StoredTensor(self.folder / name, dtype, tuple(weights.shape), offset=0, size=raw.numel())
        self.decoded[name] = weights.float()

    def add_experts(self, gate, up):
        for entry in range(ENTRIES):
            self.add(f"gate{entry}.weight", gate)
            self.add(f"up{entry}.weight", up)

    def experts(self):
        sides = [[self.decoded[f"{side}{entry}.weight"] for side in ("gate", "up")] for entry in range(ENTRIES)]
        return torch.stack([torch.stack(pair) for pair in sides])

    def quantisation(self):
        return Quantisation.of_types({name: tensor.dtype for name, tensor in self.stored.items()})

    def load(self, take, quantisation=None):
        self.weights = Weights(Arena(torch.device("cpu")), "float32", quantisation or self.quantisation())
        taken = take(self.weights)
        loader.load(match(self.weights.parameters, self.stored), None)
        return taken

    def load_experts(self, entries=range(ENTRIES), rows=ROWS, columns=COLUMNS, quantisation=None):
        place = Stack(Cut(ENTRIES, entries))
        stack = self.load(lambda each: each.stack(place, {"gate{}": rows, "up{}": rows}, columns, []), quantisation)
        return torch.stack([stack[entry].decoded() for entry in range(len(entries))]).unflatten(1, (2, -1))


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "MOST_RECODED", 3 * COLUMNS)
    return Checkpoint(tmp_path)


def assert_ranks_have_their_slices(checkpoint, expected, quantisation, **tolerances):
    torch.testing.assert_close(checkpoint.load_experts(quantisation=quantisation), expected, **tolerances)
    for rank in range(2):
        rows = Cut.evenly(ROWS, rank, 2)
        columns = Cut.evenly(COLUMNS, rank, 2, quantisation.block)
        own = checkpoint.load_experts(range(1, ENTRIES), rows, columns, quantisation)
        torch.testing.assert_close(own, expected[1:, :, rows.own][..., columns.own], **tolerances)


@pytest.mark.parametrize("dtype", GGUF_FORMATS)
def test_blocks_load_as_the_gguf_package_decodes_them(checkpoint, dtype):
    checkpoint.add_experts(dtype, dtype)
    assert_ranks_have_their_slices(checkpoint, checkpoint.experts(), checkpoint.quantisation(), rtol=1e-5, atol=1e-6)
    assert list(checkpoint.weights.format_names) == [f"GGUF {dtype}"]


@pytest.mark.parametrize("up", ["Q5_K", "BF16"])
def test_a_gate_and_an_up_of_two_types_are_decoded_and_the_plan_says_so(checkpoint, up):
    checkpoint.add_experts("Q4_K", up)
    assert_ranks_have_their_slices(checkpoint, checkpoint.experts(), checkpoint.quantisation(), rtol=0, atol=0)
    assert list(checkpoint.weights.format_names) == ["GGUF decoded on loading"]


def test_a_vector_in_blocks_is_decoded_wherever_it_is_cut(checkpoint):
    checkpoint.add("norm.weight", "Q8_0", (64,))
    norm = checkpoint.load(lambda weights: weights.joined({"norm.weight": Cut(64, range(5, 40))}, "norm"))
    assert torch.equal(norm, checkpoint.decoded["norm.weight"][5:40])


def test_each_byte_is_read_once(checkpoint, monkeypatch):
    checkpoint.add_experts("Q4_K", "Q4_K")
    sizes = []
    read = StoredTensor.read
    monkeypatch.setattr(StoredTensor, "read", lambda piece: sizes.append(piece.size) or read(piece))
    checkpoint.load_experts()
    assert sum(sizes) == sum(tensor.size for tensor in checkpoint.stored.values())


def test_a_cut_inside_a_block_is_refused(checkpoint):
    checkpoint.add_experts("Q4_K", "Q4_K")
    with pytest.raises(BadInputError, match="whole GGUF Q4_K blocks of 256"):
        checkpoint.load_experts(columns=Cut.evenly(COLUMNS, 0, 2))


def test_fp8_on_loading_is_what_compressed_tensors_would_write_however_it_is_cut(checkpoint):
    checkpoint.add_experts("BF16", "BF16")
    rows = checkpoint.experts().flatten(0, 2)
    settings = QuantizationArgs(num_bits=8, type="float", strategy="channel")
    scales, zeros = calculate_qparams(*rows.aminmax(dim=1, keepdim=True), settings)
    expected = fake_quantize(rows, scales, zeros, settings).view_as(checkpoint.experts())
    assert_ranks_have_their_slices(checkpoint, expected, Quantisation().in_fp8(), rtol=0, atol=0)


def test_fp8_on_loading_keeps_a_row_of_zeros_and_refuses_infinity(checkpoint):
    def load():
        return checkpoint.load(lambda weights: weights.matrix({"m": 2}, 32), Quantisation().in_fp8())

    checkpoint.put("m.weight", "BF16", torch.zeros(2, 32, dtype=torch.bfloat16))
    assert not load().decoded().any()
    checkpoint.put("m.weight", "BF16", torch.full((2, 32), torch.inf, dtype=torch.bfloat16))
    with pytest.raises(BadInputError, match=r"m\.weight has weights that are not finite"):
        load()
