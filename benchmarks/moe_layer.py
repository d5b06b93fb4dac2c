"""One layer of routed experts, without its router, against the floor and SGLang's.

    python benchmarks/moe_layer.py --peers sglang

It needs a GPU with 16 GB. docs/performance.md has the method.
"""

from functools import partial
from importlib import import_module
from typing import NamedTuple

import torch
from contest import contest
from results import Results, Row, arguments
from unplanned import Unplanned

from snugllm.kernels.codecs import CODECS
from snugllm.kernels.experts.fused import FusedExperts
from snugllm.kernels.experts.route import Routing
from snugllm.kernels.roofline import Roofline
from snugllm.model.memory.arena import Arena
from snugllm.model.weights.loader import load_dummy
from snugllm.model.weights.parameters import Stack, Weights
from snugllm.spec.formats import GGUF_FORMATS, PACKED_MXFP4, PACKED_NVFP4, PLAIN, WHOLE, WeightFormat, fp8, packed_int4
from snugllm.spec.placement import Cut
from snugllm.spec.quantisation import EVERY_MODULE, Quantisation, Scheme

TOP_K = 8


class Shape(NamedTuple):
    name: str
    experts: int
    hidden: int
    width: int
    stored_as: WeightFormat

    @property
    def label(self) -> str:
        return f"{self.name}, {'bf16' if self.stored_as is PLAIN else self.stored_as.kind}"


INT4 = packed_int4(32, symmetric=True)
SHAPES = (
    Shape("Qwen3-30B", 128, 2048, 768, PLAIN),
    Shape("GLM-4.7", 160, 5120, 1536, fp8((1, WHOLE), "weight_scale")),
    Shape("DeepSeek-V3, an eighth", 256, 7168, 256, fp8((128, 128), "weight_scale")),
    Shape("Qwen3-30B", 128, 2048, 768, INT4),
    Shape("GLM-4.7", 160, 5120, 1536, INT4),
    Shape("DeepSeek-V3, an eighth", 256, 7168, 256, INT4),
    Shape("Kimi-K2", 384, 7168, 2048, INT4),
    Shape("Kimi-K2", 384, 7168, 2048, PACKED_MXFP4),
    Shape("Kimi-K2", 384, 7168, 2048, PACKED_NVFP4),
    Shape("Kimi-K2", 384, 7168, 2048, GGUF_FORMATS["Q4_K"]),
)


def layers(shape: Shape, token_counts: list[int]) -> list[FusedExperts]:
    quantisation = Quantisation((Scheme(EVERY_MODULE, (shape.stored_as,)),))
    weights = Weights(Arena(torch.device("cuda")), "bfloat16", quantisation)
    stack = Stack(Cut.of(shape.experts))
    gate_up = weights.stack(stack, {"gate": shape.width, "up": shape.width}, shape.hidden, ())
    down = weights.stack(stack, {"down": shape.hidden}, shape.width, ())
    load_dummy(weights.parameters)
    for scales in (matrix.scales for matrix in (gate_up, down) if matrix.scales is not None):
        if scales.is_floating_point():  # Equal ones would hide a mistake in reading them.
            scales *= 0.5 + torch.rand_like(scales)
        else:
            scales += torch.randint_like(scales, 2)
    slots, operations = torch.arange(shape.experts, dtype=torch.int32), []
    for tokens in token_counts:
        shares, experts = torch.rand(tokens, shape.experts).topk(TOP_K)
        x = torch.randn(tokens, shape.hidden, dtype=torch.bfloat16)
        operations.append(FusedExperts(x, Routing(experts.int(), shares / TOP_K), slots, gate_up, down))
    return operations


def floor(layer: FusedExperts, roofline: Roofline, in_fp8: bool) -> float:
    """In µs."""
    experts, layout = layer.routing.experts, layer.down.layout
    size = len(experts.unique()) * (layer.gate_up[0].nbytes + layer.down[0].nbytes)
    flops = 2 * experts.numel() * 3 * layout.rows * layout.columns
    return 1e6 * roofline.seconds(size, flops / 2 if in_fp8 else flops)


def main() -> None:
    parser = arguments(__doc__, ["sglang"])
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 256, 4096])
    args = parser.parse_args()
    peers = [import_module(f"peers.{name}_experts") for name in args.peers]
    results, snug = Results(args.json), Unplanned()
    for shape in (shape for shape in SHAPES if args.only.search(shape.label)):
        torch.manual_seed(0)
        with torch.device("cuda"):
            operations = layers(shape, args.tokens)
        in_fp8 = CODECS[shape.stored_as.kind].suits_fp8_instructions and bool(snug.gpu.fp8)
        for layer in operations:
            kind = shape.stored_as.kind
            group = "One layer of experts" + ("" if kind in ("plain", "fp8") else f", {kind}")
            row = Row(group, f"{shape.label} x {len(layer.x)}", floor(layer, results.roofline, in_fp8))
            layer.reference(expected := torch.empty_like(layer.x, dtype=torch.float32))
            entries = (entry for peer in peers for entry in peer.entries(layer))
            results.add(contest(row, partial(snug.run, layer), entries, expected, 6e-2 if in_fp8 else 1e-2))
    results.summarise()


if __name__ == "__main__":
    main()
