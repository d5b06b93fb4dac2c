"""This makes random GGUF blocks. The `gguf` package decodes every type, but cannot encode the K and IQ ones."""

import gguf
import numpy as np
import torch

from snugllm.kernels.codecs import CODECS
from snugllm.kernels.codecs.ggml import unpack
from snugllm.kernels.codecs.matrix import Layout, Matrix
from snugllm.spec.formats import WHOLE

# Each kind has its group, and where its block has float16 scales.
GGUF_KINDS = {
    "mxfp4": (32, []),
    "q4_0": (32, [0]),
    "q4_1": (32, [0, 2]),
    "q5_0": (32, [0]),
    "q5_1": (32, [0, 2]),
    "q8_0": (32, [0]),
    "q2_k": (16, [80, 82]),
    "q3_k": (16, [108]),
    "q4_k": (32, [0, 2]),
    "q5_k": (32, [0, 2]),
    "q6_k": (16, [208]),
    "iq4_nl": (32, [0]),
    "iq4_xs": (32, [0]),
    "iq1_m": (256, []),
    **dict.fromkeys(["iq1_s", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"], (256, [0])),
}


def gguf_type(kind):
    return gguf.GGMLQuantizationType[kind.upper()]


def block_width(kind):
    return gguf.GGML_QUANT_SIZES[gguf_type(kind)][0]


def decode_blocks(kind, blocks):
    return torch.from_numpy(gguf.quants.dequantize(blocks.numpy(), gguf_type(kind)))


def random_blocks(kind, rows, columns, deviation):
    """Return uint8 of [rows, bytes]. All bits are random, but for scales that give about this deviation."""
    width, size = gguf.GGML_QUANT_SIZES[gguf_type(kind)]
    with torch.device("cpu"):
        sample = _scaled(kind, torch.randint(256, (256, size), dtype=torch.uint8), 1)
        scale = deviation / decode_blocks(kind, sample).square().mean().sqrt().item()
        blocks = torch.randint(256, (rows * columns // width, size), dtype=torch.uint8)
        return _scaled(kind, blocks, scale).view(rows, -1)


def _scaled(kind, blocks, scale):
    def halves():
        signs = 2 * torch.randint(2, (len(blocks), 1)) - 1
        return (scale * signs * (0.4 + 1.2 * torch.rand(len(blocks), 1))).half()

    for start in GGUF_KINDS[kind][1]:
        blocks[:, start : start + 2] = halves().view(torch.uint8)
    if kind == "mxfp4":
        blocks[:, 0] = 126 + round(np.log2(scale)) + torch.randint(3, (len(blocks),))
    if kind == "iq1_m":
        nibbles = halves().view(torch.int16) >> torch.arange(0, 16, 4) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
    return blocks


def unpacked(kind, blocks, columns):
    """Return the matrix that these blocks become."""
    group = GGUF_KINDS[kind][0]
    layout = Layout(kind, len(blocks), columns, group=group if group < columns else WHOLE)
    codebook = CODECS[kind].codebook
    parts = {
        part: codebook if part == "extras" and codebook is not None else unpack(kind, part, blocks).contiguous()
        for part in layout.tensors
    }
    return Matrix(layout, **parts)
