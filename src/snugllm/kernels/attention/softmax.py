"""This module has the online softmax that every attention kernel uses.

A kernel reads the keys a block at a time, and keeps three things for each query:

- `running_max` is the largest score so far,
- `exp_sum` is the sum of exp2(score - running_max), and
- `acc`, the accumulator, is the sum of the values with those weights.

The result is acc / exp_sum, and the log-sum-exp (LSE) of the scores is running_max + log2(exp_sum). Everything is in
base 2, since exp2 is one instruction.
"""

import math

import triton
import triton.language as tl

LOG2_E = math.log2(math.e)
_LOG2_E = tl.constexpr(LOG2_E)


@triton.jit
def start_with_sinks(
    exp_sum: tl.tensor, running_max: tl.tensor, sinks: tl.tensor, is_first: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return `exp_sum` and `running_max` after a sink, which is a key with a score of its own and a value of zeros.

    Of the programs that share a query's keys, only the first counts it.
    """
    return tl.where(is_first, 1.0, exp_sum), tl.where(is_first, sinks * _LOG2_E, running_max)


@triton.jit
def fold(
    acc: tl.tensor,
    exp_sum: tl.tensor,
    running_max: tl.tensor,
    products: tl.tensor,
    scale_log2: float,
    values: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Take in a block of keys, and return the new `acc`, `exp_sum` and `running_max`.

    `products` is the queries times the keys, with -inf where a key is masked. Each query must have seen a key by the
    end of the block. The scale is applied here, so that it shares an instruction with the subtraction.
    """
    new_max = tl.maximum(running_max, tl.max(products, axis=1) * scale_log2)
    weights = tl.exp2(products * scale_log2 - new_max[:, None])
    rescale = tl.exp2(running_max - new_max)
    acc = tl.dot(weights.to(values.dtype), values, acc * rescale[:, None], input_precision="ieee")
    exp_sum = exp_sum * rescale + tl.sum(weights, axis=1)
    return acc, exp_sum, new_max
