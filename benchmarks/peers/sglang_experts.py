"""SGLang's Triton layer of experts, with its own choice of tiles and with each that it ships for a shape like this."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import product
from pathlib import Path
from unittest.mock import patch

import torch
from contest import Entry
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
from sglang.srt.runtime_context import get_context, get_parallel
from torch import Tensor

from snugllm.kernels.experts.fused import FusedExperts

Tiles = tuple[dict[str, int], dict[str, int]]  # of the two products

get_context().override_server_args().install()


def entries(layer: FusedExperts) -> Iterator[Entry]:
    if (kind := layer.down.layout.kind) == "int4":
        return  # SGLang's kernel for these is a compiled one.
    choices = {"its own tiles": None} | _shipped(layer)
    for (name, tiles), fused in product(choices.items(), (False, True) if kind == "plain" else (False,)):
        yield Entry("SGLang", name + fused * ", fused activation", partial(_experts, layer, tiles, fused))


def _shipped(layer: FusedExperts) -> dict[str, Tiles]:
    """For an H100 or H200, this format, and as many experts or one shared more. Of this width, if there are any."""
    layout, experts = layer.down.layout, len(layer.down.values)
    scales = r",block_shape=\[128, 128\]" if layout.groups > 1 else "(,per_channel_quant=True)?"
    stored = f",dtype=fp8_w8a8{scales}" if layout.kind == "fp8" else ""
    pattern = rf"E=({experts}|{experts + 1}),N=\d+,device_name=NVIDIA_(H100_80GB_HBM3|H200){stored}"
    files = sorted(Path(fused_moe.__file__).parent.glob("configs/*/*.json"))
    files = [file for file in files if re.fullmatch(pattern, file.stem)]
    distinct = {}
    for file in [file for file in files if f",N={layout.columns}," in file.name] or files:
        down = file.with_stem(f"{file.stem}_down")
        up, down = (_nearest(each, len(layer.x)) for each in (file, down if down.exists() else file))
        tiles = up, down | {"BLOCK_SIZE_M": up["BLOCK_SIZE_M"]}  # They share one sort.
        distinct[str(tiles)] = f"tiles of {file.parent.name}/{file.stem.partition(',dtype')[0]}", tiles
    return dict(distinct.values())


def _nearest(file: Path, tokens: int) -> dict[str, int]:
    by_tokens = json.loads(file.read_text())
    return by_tokens[min(by_tokens, key=lambda size: abs(int(size) - tokens))]


def _experts(layer: FusedExperts, tiles: Tiles | None, fused: bool) -> Callable[[], Tensor]:
    gate_up, layout = layer.gate_up.values, layer.down.layout
    settings = {"filter_expert": False, "fuse_swiglu_interleaved": fused}
    if fused:
        gate_up = torch.stack(gate_up.chunk(2, dim=1), dim=2).flatten(1, 2)
    if layout.kind == "fp8":
        settings |= {"block_shape": [128, 128]} if layout.groups > 1 else {"per_channel_quant": True}
        first, second = (matrix.scales.mT.contiguous() for matrix in (layer.gate_up, layer.down))
        settings |= {"use_fp8_w8a8": True, "w1_scale": first, "w2_scale": second}
    inputs = (layer.x, gate_up, layer.down.values, layer.routing.weights, layer.routing.experts)

    def work() -> Tensor:
        chosen = tiles and patch.object(
            fused_moe, "try_get_optimal_moe_config", return_value=(tiles[0], ({**tiles[1]}, None))
        )
        with get_parallel().override(tp_group=None), chosen or nullcontext():
            return fused_moe.fused_experts_impl(*inputs, **settings)

    return work
