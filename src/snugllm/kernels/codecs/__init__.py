"""A codec is one layout of weights in memory, with all the code that is particular to it."""

from snugllm.kernels.codecs.codec import Codec
from snugllm.kernels.codecs.fp8 import Fp8Codec
from snugllm.kernels.codecs.int4 import Int4Codec
from snugllm.kernels.codecs.plain import PlainCodec

CODECS: dict[str, Codec] = {"plain": PlainCodec(), "fp8": Fp8Codec(), "int4": Int4Codec()}
"""A `Layout` and a checkpoint's `WeightFormat` name their codec by its key here, which is their `kind`."""
