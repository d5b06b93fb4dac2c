"""GGUF's blocks, as they are taken apart, against the `gguf` package's reading of them."""

import pytest
import torch

from tests.support.blocks import GGUF_KINDS, block_width, decode_blocks, random_blocks, unpacked


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("rows", "count"), [(1, 1), (5, 1), (1, 3), (37, 3)])
@pytest.mark.parametrize("kind", GGUF_KINDS)
def test_every_weight_keeps_its_exact_value(kind, rows, count):
    columns = count * block_width(kind)
    blocks = random_blocks(kind, rows, columns, deviation=0.05)
    matrix = unpacked(kind, blocks, columns)
    described = [(spec.shape, spec.dtype) for spec in matrix.layout.tensors.values()]
    assert [(part.shape, part.dtype) for part in matrix.parts] == described
    assert torch.equal(matrix.decoded(), decode_blocks(kind, blocks))
    assert torch.equal(matrix.decoded(rows - 1), decode_blocks(kind, blocks)[-1:])


@pytest.mark.parametrize("kind", GGUF_KINDS)
def test_a_matrix_takes_at_most_5_percent_more_memory_than_its_blocks(kind):
    blocks = random_blocks(kind, 768, 2048, deviation=0.05)
    assert unpacked(kind, blocks, 2048).nbytes <= 1.05 * blocks.nbytes
