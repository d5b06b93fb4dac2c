"""One layer of routed experts, without its router, against the time that reading their weights takes.

    python benchmarks/moe_layer.py

It needs a GPU with 16 GB. docs/performance.md has the method.
"""

import argparse
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import triton

from snugllm.kernels.launch import Launch
from snugllm.kernels.moe import FusedExperts
from snugllm.kernels.route import Routing
from snugllm.memory.arena import Arena
from snugllm.memory.weights import Stack, Weights
from snugllm.planner.probe import probe
from snugllm.planner.tiles import choose_tile
from snugllm.runtime.loader import load_dummy
from snugllm.spec.formats import PLAIN, WHOLE, WeightFormat, fp8, packed_int4
from snugllm.spec.machine import Gpu
from snugllm.spec.options import Options
from snugllm.spec.placement import Cut
from snugllm.spec.plan import PlannedLaunch, Tile
from snugllm.spec.quantisation import EVERY_MODULE, Quantisation, Scheme

TOP_K = 8


class Shape(NamedTuple):
    name: str
    experts: int
    hidden: int
    width: int
    stored_as: WeightFormat


INT4 = packed_int4(32, symmetric=True)
SHAPES = (
    Shape("Qwen3-30B", 128, 2048, 768, PLAIN),
    Shape("GLM-4.7", 160, 5120, 1536, fp8((1, WHOLE), "weight_scale")),
    Shape("DeepSeek-V3, an eighth", 256, 7168, 256, fp8((128, 128), "weight_scale")),
    Shape("Qwen3-30B", 128, 2048, 768, INT4),
    Shape("GLM-4.7", 160, 5120, 1536, INT4),
    Shape("DeepSeek-V3, an eighth", 256, 7168, 256, INT4),
    Shape("Kimi-K2", 384, 7168, 2048, INT4),
)


@dataclass
class Launcher:
    """Gives each launch the tile that a plan would."""

    gpu: Gpu
    tiles: dict[str, Tile] = field(default_factory=dict)

    def __call__(self, launch: Launch) -> None:
        if launch.key not in self.tiles:
            planned = choose_tile(launch, self.gpu)
            assert isinstance(planned, PlannedLaunch), planned
            self.tiles[launch.key] = planned.tile
        launch.start(self.tiles[launch.key])


def microseconds(work: Callable[[], object]) -> float:
    """The median of 25 replays of a graph, each after a read that empties the L2 cache."""
    work()
    graph, filler = torch.cuda.CUDAGraph(), torch.ones(2**27)
    with torch.cuda.graph(graph):
        work()
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(25)]
    for start, end in events:
        filler.sum()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return 1000 * statistics.median(start.elapsed_time(end) for start, end in events)


def bandwidth() -> float:
    """Bytes a microsecond, in a sum over 4 GiB."""
    data = torch.randn(2**30)
    return data.nbytes / microseconds(data.sum)


def layers(shape: Shape, token_counts: list[int]) -> list[FusedExperts]:
    quantisation = Quantisation((Scheme(EVERY_MODULE, (shape.stored_as,)),))
    weights = Weights(Arena(torch.device("cuda")), "bfloat16", quantisation)
    stack = Stack(Cut.of(shape.experts))
    gate_up = weights.stack(stack, {"gate": shape.width, "up": shape.width}, shape.hidden, ())
    down = weights.stack(stack, {"down": shape.hidden}, shape.width, ())
    load_dummy(weights.parameters)
    slots, operations = torch.arange(shape.experts, dtype=torch.int32), []
    for tokens in token_counts:
        shares, experts = torch.rand(tokens, shape.experts).topk(TOP_K)
        x = torch.randn(tokens, shape.hidden, dtype=torch.bfloat16)
        operations.append(FusedExperts(x, Routing(experts.int(), shares / TOP_K), slots, gate_up, down))
    return operations


def bytes_read(layer: FusedExperts) -> int:
    return len(layer.routing.experts.unique()) * (layer.gate_up[0].nbytes + layer.down[0].nbytes)


def report(shape: Shape, layer: FusedExperts, launcher: Launcher, rate: float) -> None:
    out, expected = layer.output(), torch.empty_like(layer.x, dtype=torch.float32)
    time, floor = microseconds(lambda: layer.triton(out, launcher)), bytes_read(layer) / rate
    layer.reference(expected)
    error = (out - expected).norm() / expected.norm()
    figures = f"{len(out):7} {floor:8.0f} {time:8.0f} {time / floor:6.2f} {error:7.4f}"
    print(f"{shape.name:23} {shape.stored_as.name:22}", figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 256, 4096])
    token_counts = parser.parse_args().tokens
    torch.manual_seed(0)
    torch.set_default_device("cuda")
    gpu, rate = probe(Options(device="cuda")).gpu, bandwidth()
    assert gpu
    print(f"{gpu.name}, torch {torch.__version__}, Triton {triton.__version__}; it reads {rate / 1e6:.2f} TB/s")
    print(f"{'':46} {'tokens':>7} {'floor µs':>8} {'Snug µs':>8} {'ratio':>6} {'error':>7}")
    for shape in SHAPES:
        for layer in layers(shape, token_counts):
            report(shape, layer, Launcher(gpu), rate)


if __name__ == "__main__":
    main()
