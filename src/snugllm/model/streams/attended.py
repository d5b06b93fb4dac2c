"""Kimi-K3's residual starts afresh every few layers, and each block reads a mix of all the residuals so far.

The embedding is the first of them. None outlives the step.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from snugllm.kernels.streams.attended import AttendToResiduals
from snugllm.model.batch import Batch
from snugllm.model.builder import Builder
from snugllm.model.parts import Stream
from snugllm.model.spec import StreamSpec


@dataclass(frozen=True)
class AttendedSpec(StreamSpec):
    """A mix has the tensors `NAME_proj.weight` and `NAME_norm.weight`."""

    eps: float
    period: int  # the layers that write to one residual
    mixes: tuple[str, ...]  # of each sublayer, within its layer
    final_mix: str
    final_norm: str = "model.norm"

    is_one_sum = False

    def build(self, builder: Builder) -> "Attended":
        return Attended(builder, self)


class _Mix(NamedTuple):
    """A block, or the head, reads this many residuals through these weights."""

    residuals: int
    query: Tensor
    key_weight: Tensor
    weight: Tensor

    @classmethod
    def of(cls, builder: Builder, *, count: int, mix: str, norm: str) -> "_Mix":
        weights = builder.weights
        hidden = builder.model.hidden_size
        return cls(
            residuals=count,
            query=weights.plain([f"{mix}_proj.weight"], (1, hidden), "bias").flatten(),
            key_weight=weights.plain([f"{mix}_norm.weight"], (hidden,), "norm"),
            weight=weights.plain([f"{norm}.weight"], (hidden,), "norm"),
        )


class Attended(Stream):
    """A result is added by the kernel that computes the next input, so it waits here until then."""

    _residuals: Tensor
    _unadded: Tensor

    def __init__(self, builder: Builder, spec: AttendedSpec) -> None:
        self._eps = spec.eps
        self._mixes = []
        count = 1
        for index, layer in enumerate(builder.model.layers):
            for mix, sublayer in zip(spec.mixes, layer.sublayers, strict=True):
                names = {"mix": f"{layer.name}.{mix}", "norm": f"{layer.name}.{sublayer.norm}"}
                self._mixes.append(_Mix.of(builder, count=count, **names))
                count = 2 + index // spec.period  # A run's first block starts its residual.
        self._mixes.append(_Mix.of(builder, count=count, mix=spec.final_mix, norm=spec.final_norm))

    def begin(self, batch: Batch, embeddings: Tensor) -> None:
        self._residuals = embeddings.new_empty(self._mixes[-1].residuals, *embeddings.shape)
        self._unadded = embeddings

    def read(self, batch: Batch, block: int) -> Tensor:
        mix = self._mixes[block]
        attend = AttendToResiduals(
            x=self._unadded,
            residuals=self._residuals[: mix.residuals],
            is_first=block == 0 or mix.residuals > self._mixes[block - 1].residuals,
            query=mix.query,
            key_weight=mix.key_weight,
            weight=mix.weight,
            eps=self._eps,
        )
        del self._unadded
        return batch.run(attend)

    def write(self, batch: Batch, block: int, part: Tensor) -> None:
        self._unadded = batch.sum_over_ranks(part)

    def end(self) -> None:
        del self._residuals
