"""One layer of routed experts on the CPU, against the memory's bandwidth and, if its folder is given, kt-kernel.

    python benchmarks/cpu_experts.py --tokens 1 16 512 --kt-kernel SITE_PACKAGES/kt_kernel

docs/performance.md has the method.
"""

import argparse
import importlib.util
import math
import statistics
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from types import ModuleType

import torch
from ram import memory_reader
from torch import Tensor

from snugllm.kernels import native
from snugllm.kernels.codecs.grids import GRID_CODECS
from snugllm.kernels.codecs.matrix import Layout, Matrix
from snugllm.kernels.experts.fused import FusedExperts
from snugllm.kernels.experts.route import Routing
from snugllm.spec.formats import WHOLE
from snugllm.system.quotas import usable_cores
from snugllm.system.timing import seconds

Layer = Callable[[Tensor, Routing], Tensor]

TOP_K, ROUNDS = 8, 5
PREPARED = ", prepared"
SHAPES = {"granite": (1024, 512), "qwen3": (2048, 768), "glm": (5120, 1536), "flash": (4096, 2048)}  # hidden, width
# Kind, rows and columns that share a scale, and kt-kernel's classes.
FORMATS = {
    "bf16": ("plain", 1, WHOLE, ("AMXBF16_MOE", "AVX2BF16_MOE")),
    "fp8-channel": ("fp8", 1, WHOLE, ("AMXFP8PerChannel_MOE",)),
    "fp8-block": ("fp8", 128, 128, ("AMXFP8_MOE", "AVX2FP8_MOE")),
    "int4": ("int4", 1, 32, ("AMXInt4_KGroup_MOE", "AVX2RawInt4_MOE")),
    **{kind: (kind, 1, 32, ()) for kind in ("mxfp4", "mxfp8", "q4_0", "q5_0", "q8_0", "q4_k", "q5_k", "iq4_xs")},
    **{kind: (kind, 1, 16, ()) for kind in ("nvfp4", "q2_k", "q3_k", "q6_k")},
    **{kind: (kind, 1, 256, ()) for kind in GRID_CODECS},
}


def random_stack(layout: Layout, count: int, parts: int) -> Matrix:
    """Return a stack of one random matrix, repeated. int4 has no zero points, since kt-kernel's takes none."""
    specs = {name: spec for name, spec in layout.tensors.items() if (layout.kind, name) != ("int4", "extras")}
    tensors = {
        name: torch.empty(count, *spec.shape, dtype=spec.dtype or torch.bfloat16) for name, spec in specs.items()
    }
    stack = Matrix(layout, **tensors)
    native.place(stack, parts)
    for name, tensor in tensors.items():
        one = torch.empty_like(tensor[0])
        layout.codec.fill_dummy(name, one, deviation=layout.columns**-0.5, generator=torch.default_generator)
        tensor.copy_(one)
    return stack


def on_path(path: str, gate_up: Matrix, down: Matrix) -> Layer:
    slot_of = torch.arange(len(down.values), dtype=torch.int32)

    def layer(x: Tensor, routing: Routing) -> Tensor:
        operation = FusedExperts(x, routing, slot_of, gate_up, down)
        out = operation.output()
        operation.reference(out) if path == "torch" else operation.native(out)
        return out

    return layer


def prepared(gate_up: Matrix, down: Matrix) -> Layer:
    """Pack each call's arguments only once, as the CPU's worker and a recorded decode step do."""
    slot_of = torch.arange(len(down.values), dtype=torch.int32)
    scratch = cache(native.scratch)

    @cache
    def prepare(x: Tensor, routing: Routing) -> tuple[Callable[[], None], Tensor]:
        operation = FusedExperts(x, routing, slot_of, gate_up, down)
        out = operation.output()
        calls = []
        with native.deferring(lambda call, _: calls.append(call)):
            native.call("fused_experts", **operation.native_arguments(out, scratch=scratch(operation.native_scratch())))
        return calls[0], out

    def layer(x: Tensor, routing: Routing) -> Tensor:
        call, out = prepare(x, routing)
        call()
        return out

    return layer


class KtKernel:
    """Its extension alone, called from the benchmark's own thread, with no queue between."""

    def __init__(self, folder: Path, variant: str, threads: int) -> None:
        file = next(folder.glob(f"_kt_kernel_ext_{variant}.*"))
        self.module: ModuleType = importlib.util.module_from_spec(
            importlib.util.spec_from_file_location("kt_kernel_ext", file)
        )
        config = self.module.WorkerPoolConfig()
        config.subpool_count, config.subpool_numa_map, config.subpool_thread_count = 1, [0], [threads]
        self.runner = self.module.CPUInfer(config)

    def layers(
        self, classes: tuple[str, ...], gate_up: Matrix, down: Matrix, tokens: int
    ) -> Iterator[tuple[str, Layer]]:
        count, hidden, width = len(down.values), down.layout.rows, down.layout.columns
        config = self.module.moe.MOEConfig(count, TOP_K, hidden, width, 0)
        config.pool, config.max_len = self.runner.backend_, tokens
        tensors = {"projs": [*gate_up.values.chunk(2, dim=1), down.values]}
        if down.scales is not None:
            tensors["scales"] = [each.mT.contiguous() for each in (*gate_up.scales.chunk(2, dim=2), down.scales)]
            settings = config.quant_config
            settings.bits, settings.per_channel = 8 if down.layout.kind == "fp8" else 4, down.layout.groups == 1
            settings.group_size = 0 if settings.per_channel else down.layout.group
        for suffix, stacks in tensors.items():
            for name, stack in zip(("gate", "up", "down"), stacks, strict=True):
                setattr(config, f"{name}_{suffix}", [[entry.data_ptr() for entry in stack]])
        for name in classes:
            if hasattr(self.module.moe, name):
                moe, identity = getattr(self.module.moe, name)(config), torch.arange(count)
                self.runner.submit(moe.load_weights_task(identity.data_ptr()))
                self.runner.sync()
                yield f"kt-kernel {name}", self._forward(moe, keep=tensors)

    @staticmethod
    def _forward(moe: object, keep: object) -> Layer:
        def layer(x: Tensor, routing: Routing, _: object = keep) -> Tensor:
            out, tokens, chosen = torch.empty_like(x), torch.tensor([len(x)], dtype=torch.int32), routing.experts.long()
            inputs = (chosen.data_ptr(), routing.weights.data_ptr(), x.data_ptr())
            moe.forward(tokens.data_ptr(), TOP_K, *inputs, out.data_ptr(), False)
            return out

        return layer


def compare(
    layers: dict[str, Layer], gate_up: Matrix, down: Matrix, tokens: int, budget: float, bandwidth: Callable[[], float]
) -> None:
    """Rounds go through every contender in turn. Calls cycle through the experts, so none is in cache."""
    count, hidden = len(down.values), down.layout.rows
    x, weights = torch.randn(tokens, hidden, dtype=torch.bfloat16), torch.rand(tokens, TOP_K)
    chosen = torch.rand(tokens, count).topk(TOP_K).indices if tokens > 1 else torch.arange(TOP_K)[None]
    order = torch.randperm(count, dtype=torch.int32)
    routings = [Routing(order[(chosen + shift) % count], weights) for shift in range(0, count, TOP_K)]
    copies = 3 if tokens < 3 else 1  # With fewer tokens, the reference multiplies plain weights in their own type.
    repeated = Routing(*(each.repeat(copies, 1) for each in routings[0]))
    expected = on_path("torch", gate_up, down)(x.float().repeat(copies, 1), repeated)[:tokens]
    times: dict[str, list[float]] = {name: [] for name in layers}
    errors = {}
    bandwidths = []
    for _ in range(ROUNDS):
        bandwidths.append(bandwidth())
        for name, layer in layers.items():
            path = name.removesuffix(PREPARED)
            if path in native.paths():
                native.use_path(path)
            time.sleep(0.1)  # for the last contender's threads to sleep
            errors[name] = torch.dist(layer(x, routings[0]).float(), expected) / expected.norm()
            end, turn = time.perf_counter() + budget / ROUNDS, 0
            while not turn or time.perf_counter() < end:
                turn += 1
                times[name].append(seconds(layer, x, routings[turn % len(routings)]))
    read = len(chosen.unique()) * (gate_up[0].nbytes + down[0].nbytes)
    flops = 6 * tokens * TOP_K * hidden * down.layout.columns
    ram = statistics.median(bandwidths)
    for name, each in times.items():
        median = statistics.median(each)
        share = f"{read / median / ram:4.0%} of {ram / 1e9:.1f}"
        rates = f"{read / median / 1e9:6.1f} GB/s, {share} {flops / median / 1e9:7.0f} GFLOP/s"
        print(f"  {tokens:5} tokens  {name:32} {median * 1e3:9.3f} ms {rates}  error {errors[name]:.1e}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["qwen3", "glm"])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["bf16", "fp8-block", "int4", "mxfp4", "q4_k"])
    parser.add_argument("--paths", nargs="+", choices=[*native.paths(), "torch"], default=native.paths()[:1])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1])
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--gigabytes", type=float, default=2, help="of experts; several times the largest cache")
    parser.add_argument("--seconds", type=float, default=1, help="for each figure")
    parser.add_argument("--kt-kernel", type=Path, help="the folder of the package kt_kernel")
    parser.add_argument("--kt-variant", default="avx2", help="which of its builds: avx2, avx512_base, amx and so on")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    native.set_threads(args.threads)
    bandwidth = memory_reader(int(args.gigabytes * 1e9))
    peer = KtKernel(args.kt_kernel, args.kt_variant, args.threads) if args.kt_kernel else None

    for shape in args.shapes:
        hidden, width = SHAPES[shape]
        for name in args.formats:
            kind, scale_rows, group, classes = FORMATS[name]
            size = 3 * random_stack(Layout(kind, hidden, width, scale_rows, group), count=1, parts=1).values.nbytes
            count = TOP_K * math.ceil(args.gigabytes * 1e9 / size / TOP_K)
            gate_up = random_stack(Layout(kind, 2 * width, hidden, scale_rows, group), count, parts=2)
            down = random_stack(Layout(kind, hidden, width, scale_rows, group), count, parts=1)
            layers = {path: on_path(path, gate_up, down) for path in args.paths}
            layers |= {path + PREPARED: prepared(gate_up, down) for path in args.paths if path != "torch"}
            layers.update(peer.layers(classes, gate_up, down, max(args.tokens)) if peer else {})
            print(f"{shape}, {name}, {count} experts")
            for tokens in args.tokens:
                compare(layers, gate_up, down, tokens, args.seconds, bandwidth)


if __name__ == "__main__":
    main()
