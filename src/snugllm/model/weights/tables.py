"""A table of n-grams is too large for one file, so checkpoints store it in shards of its rows."""

from snugllm.model.weights.sources import StoredMatrix
from snugllm.spec import formats
from snugllm.spec.formats import MODELOPT_NVFP4, PLAIN, WHOLE, WeightFormat
from snugllm.spec.placement import Cut
from snugllm.spec.quantisation import Quantisation
from snugllm.spec.sizes import ceil_div

_FP8 = formats.fp8((WHOLE, WHOLE), "weight_scale")

TABLE_FORMATS = {"float8_e4m3fn": _FP8, "nvfp4": MODELOPT_NVFP4}
"""A config may state a table's format by one of these names."""


def table_format(quantisation: Quantisation, name: str) -> WeightFormat:
    """Return a table's format. In fp8 it has one scale, whatever blocks the other matrices have."""
    names = [f"{name}.shard_0.weight", f"{name}.weight"]
    if quantisation.is_exact:
        return quantisation.format_of(names[1:], usually_quantised=False)
    if quantisation.tensors is None:
        if quantisation.format_of(names, usually_quantised=False) == MODELOPT_NVFP4:
            return MODELOPT_NVFP4
        return _FP8 if quantisation.format_of(names).kind == "fp8" else PLAIN
    if f"{name}.weight_scale_2" in quantisation.tensors:
        return MODELOPT_NVFP4
    return _FP8 if f"{name}.weight_scale" in quantisation.tensors else PLAIN


def in_shards(name: str, rows: Cut, shards: int) -> list[StoredMatrix]:
    """Find a rank's rows in the shards. A scale for all the rows is stored once, under the table's own name."""
    height = ceil_div(rows.whole, shards)
    stored = []
    for index, start in enumerate(range(0, rows.whole, height)):
        size = min(height, rows.whole - start)
        own = range(max(rows.own.start - start, 0), min(rows.own.stop - start, size))
        if own:
            first_row = start + own.start - rows.own.start
            stored.append(
                StoredMatrix(f"{name}.shard_{index}.weight", first_row, Cut(size, own), whole=f"{name}.weight")
            )
    return stored
