"""The online softmax of every attention kernel.

For each query, `peak` is the largest score so far, `mass` the sum of exp2(score - peak), and `total` the values
summed with those weights. Base 2 is one instruction.
"""

import math

import triton
import triton.language as tl

LOG2_E = math.log2(math.e)


@triton.jit
def fold(
    total: tl.tensor, mass: tl.tensor, peak: tl.tensor, products: tl.tensor, scale_log2: float, values: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Take in a block of keys. Each query must have seen one by the end of it.

    A score is a product times the scale, which is applied here so that it shares an instruction with the subtraction.
    """
    new_peak = tl.maximum(peak, tl.max(products, axis=1) * scale_log2)
    weights = tl.exp2(products * scale_log2 - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    total = tl.dot(weights.to(values.dtype), values, total * decay[:, None], input_precision="ieee")
    return total, mass * decay + tl.sum(weights, axis=1), new_peak
