"""A rank's slice of a matrix reads the very weights that the whole matrix has there, and no others, in every format."""

import pytest
import torch
from safetensors.torch import save_file

from snugllm.checkpoint.shards import list_tensors
from snugllm.checkpoint.source import find_model
from snugllm.kernels.fp8 import FP8
from snugllm.model.memory.arena import Arena
from snugllm.model.weights import loader
from snugllm.model.weights.matching import match
from snugllm.model.weights.parameters import Stack, Weights
from snugllm.spec import formats
from snugllm.spec.placement import Cut
from snugllm.spec.quantisation import EVERY_MODULE, Quantisation, Scheme

FORMATS = {
    "plain": formats.PLAIN,
    "fp8-block": formats.fp8((128, 128), "weight_scale"),
    "fp8-channel": formats.fp8((1, formats.WHOLE), "weight_scale"),
    "fp8-tensor": formats.fp8((formats.WHOLE, formats.WHOLE), "weight_scale"),
    "int4": formats.packed_int4(32, symmetric=False),
    "int4-channel": formats.packed_int4(formats.WHOLE, symmetric=True),
    "gptq": formats.gptq(64, zero_offset=0),
    "awq": formats.awq(32),
}
ROWS, COLUMNS, ENTRIES = 200, 296, 3


def stored(weight_format, name, *shape):
    tensors = {}
    for part in weight_format.parts:
        size = (*shape[:-2], *part.shapes(rows=shape[-2], columns=shape[-1])[0])
        kind = {"I32": torch.int32, "F8_E4M3": FP8}.get(part.dtypes[0], torch.float32)
        tensors[part.name(name)] = (torch.randn(size) * (2**29 if kind == torch.int32 else 1)).to(kind)
    return tensors


@pytest.mark.parametrize("fused", [False, True], ids=["singly", "fused"])
@pytest.mark.parametrize("name", FORMATS)
def test_slices_of_joined_matrices(tmp_path, monkeypatch, name, fused):
    monkeypatch.setattr(loader, "MOST_READ", 5000)
    weight_format = FORMATS[name]
    names = [f"{side}{entry}.weight" for side in "ab" for entry in range(ENTRIES)]
    parts = [stored(weight_format, "all.weight", ENTRIES, 2 * ROWS, COLUMNS)] if fused else []
    parts = parts or [stored(weight_format, each, ROWS, COLUMNS) for each in names]
    save_file({key: tensor for part in parts for key, tensor in part.items()}, tmp_path / "model.safetensors")
    quantisation = Quantisation((Scheme(EVERY_MODULE, (weight_format,)),))

    read = []

    def counted(piece, source, uncounted=loader._read):
        values = uncounted(piece, source)
        read.append(values.nbytes * (source.columns is not None))
        return values

    monkeypatch.setattr(loader, "_read", counted)

    def loaded(entries, rows, columns):
        weights = Weights(Arena(torch.device("cpu")), "float32", quantisation)
        stack = weights.stack(Stack(Cut(ENTRIES, entries)), {"a{}": rows, "b{}": rows}, columns, ["all.weight"])
        loader.load(match(weights.parameters, list_tensors(find_model(str(tmp_path)))), None)
        return torch.stack([stack[entry].decoded() for entry in range(len(entries))]).unflatten(1, (2, -1))

    whole = loaded(range(ENTRIES), ROWS, COLUMNS)
    bytes_a_weight = sum(read) / whole.numel()
    for rank in range(3):
        read.clear()
        rows, columns = Cut.evenly(10, rank, 3) * 20, Cut.evenly(COLUMNS, rank, 3, quantisation.block)
        expected = whole[1:, :, rows.own][..., columns.own]
        assert torch.equal(loaded(range(1, ENTRIES), rows, columns), expected)
        assert 1 <= sum(read) / (expected.numel() * bytes_a_weight) < 1.15  # A cut may fall inside a word.
