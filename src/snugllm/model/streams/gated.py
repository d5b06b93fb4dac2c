"""Gated streams are several residuals that never mix. Each block reads and writes them through gates."""

from dataclasses import dataclass

from torch import Tensor

from snugllm.kernels.launch import FEW_TOKENS
from snugllm.kernels.matmul.linear import Linear
from snugllm.kernels.streams.gated import AddToStreams, AverageStreams, GateStreams, activate_latents
from snugllm.model.batch import Batch
from snugllm.model.builder import Builder
from snugllm.model.projection import Projection
from snugllm.model.spec import StreamSpec
from snugllm.model.streams.several import SeveralStreams
from snugllm.model.weights.parameters import Rows
from snugllm.spec.placement import Cut

_WRITE_GATE_COPIES = 2  # With four streams, that leaves the rows of a matmul's result aligned.
_MOST_FUSED_RANK = 1024


@dataclass(frozen=True, kw_only=True)
class GatedSpec(StreamSpec):
    """A sublayer's `norm` names a module with hc_norm and the gates' matrices.

    A block that reads all the streams has no gates, and there it names the norm itself.
    """

    streams: int
    rank: int
    eps: float
    final_mixer: str

    is_one_sum = False

    def build(self, builder: Builder) -> "Gated":
        return Gated(builder, self)


class _Gates:
    def __init__(self, builder: Builder, name: str, spec: GatedSpec, *, writes: bool) -> None:
        width = spec.streams * builder.model.hidden_size
        modules: dict[str, Rows] = {f"{name}.input_mix_weight_down": spec.rank}
        if writes:
            modules[f"{name}.block_inject_weight"] = (Cut.of(spec.streams),) * _WRITE_GATE_COPIES
        self._down = Projection(builder.weights, modules, width)
        self._up = builder.weights.matrix({f"{name}.input_mix_weight_up": width}, spec.rank)
        self._may_fuse = builder.gpu is not None and spec.rank <= _MOST_FUSED_RANK  # A CPU gains nothing by it.

    def __call__(self, batch: Batch, normed: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the block's input, and the gates of its result."""
        count = normed.shape[1]
        latents, *writing = self._down.by_module(batch.run, normed.flatten(1))
        if self._may_fuse and len(normed) <= FEW_TOKENS:
            x = batch.run(GateStreams(normed, latents, self._up))
        else:
            gates = batch.run(Linear(activate_latents(latents, count), self._up))
            x = batch.run(AverageStreams(normed, gates))
        return x, writing[0][:, :count] if writing else None


class Gated(SeveralStreams):
    _write_gates: Tensor | None = None

    def __init__(self, builder: Builder, spec: GatedSpec) -> None:
        super().__init__(builder)
        self._eps = spec.eps
        self._gates: list[_Gates | None] = []
        norms = []
        for layer in builder.model.layers:
            for sublayer in layer.sublayers:
                name = f"{layer.name}.{sublayer.norm}"
                is_gated = not sublayer.block.reads_all_streams
                self._gates.append(_Gates(builder, name, spec, writes=True) if is_gated else None)
                norms.append(f"{name}.hc_norm" if is_gated else name)
        self._gates.append(_Gates(builder, spec.final_mixer, spec, writes=False))
        self._norms = [
            builder.weights.plain([f"{name}.weight"], (self._count * self._hidden,), "norm").view(self._count, -1)
            for name in (*norms, f"{spec.final_mixer}.hc_norm")
        ]

    def read(self, batch: Batch, block: int) -> Tensor:
        normed = batch.run(AddToStreams(self._streams, self._unadded, self._write_gates, self._norms[block], self._eps))
        self._unadded = self._write_gates = None
        gates = self._gates[block]
        if gates is None:
            return normed.flatten(1)
        x, self._write_gates = gates(batch, normed)
        return x

    def end(self) -> None:
        super().end()
        self._write_gates = None
