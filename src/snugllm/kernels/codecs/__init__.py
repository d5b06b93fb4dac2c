"""A codec is one layout of weights in memory, with all the code that is particular to it."""

import gguf

from snugllm.kernels.codecs.codec import Codec
from snugllm.kernels.codecs.fp4 import Mxfp4Codec, Nvfp4Codec
from snugllm.kernels.codecs.fp8 import Fp8Codec, Mxfp8Codec
from snugllm.kernels.codecs.grids import GRID_CODECS
from snugllm.kernels.codecs.int4 import Int4Codec
from snugllm.kernels.codecs.int8 import Int8Codec
from snugllm.kernels.codecs.plain import PlainCodec
from snugllm.kernels.codecs.scalings import OffsetCodec, ScaledCodec, TwoLevelCodec, TwoLevelOffsetCodec
from snugllm.kernels.codecs.tables import Table

_NONLINEAR = Table(gguf.quants.IQ4_NL.kvalues)

CODECS: dict[str, Codec] = {
    "plain": PlainCodec(),
    "fp8": Fp8Codec(),
    "int4": Int4Codec(),
    "mxfp4": Mxfp4Codec(),
    "nvfp4": Nvfp4Codec(),
    "mxfp8": Mxfp8Codec(),
    "q4_0": ScaledCodec(4),
    "q4_1": OffsetCodec(4),
    "q5_0": ScaledCodec(4, 1),
    "q5_1": OffsetCodec(4, 1),
    "q8_0": Int8Codec(),
    "q2_k": TwoLevelOffsetCodec(2, step_bits=4),
    "q3_k": TwoLevelCodec(2, 1),
    "q4_k": TwoLevelOffsetCodec(4, step_bits=8),
    "q5_k": TwoLevelOffsetCodec(4, 1, step_bits=8),
    "q6_k": TwoLevelCodec(4, 2),
    "iq4_nl": ScaledCodec(4, table=_NONLINEAR),
    "iq4_xs": TwoLevelCodec(4, table=_NONLINEAR),
    **GRID_CODECS,
}
"""A `Layout` and a checkpoint's `WeightFormat` name their codec by its key here, which is their `kind`."""
