"""Hyper-connections (mHC) keep several residual streams, which each token mixes anew for each block."""

from dataclasses import dataclass

import torch
from torch import Tensor

from snugllm.kernels.streams.mixed import Mixer, MixStreams
from snugllm.model.batch import Batch
from snugllm.model.builder import Builder
from snugllm.model.spec import StreamSpec
from snugllm.model.streams.several import SeveralStreams


@dataclass(frozen=True, kw_only=True)
class MixedSpec(StreamSpec):
    """A mixer has the tensors `NAME_fn`, `NAME_scale` and `NAME_base`."""

    streams: int
    eps: float
    mixing_eps: float
    iterations: int  # of Sinkhorn's
    final_norm: str
    final_mixer: str | None  # Without one, the head reads the mean of the streams.
    mixers: tuple[str, ...] = ("hc_attn", "hc_ffn")  # of each sublayer, within its layer

    is_one_sum = False

    def build(self, builder: Builder) -> "Mixed":
        return Mixed(builder, self)


class Mixed(SeveralStreams):
    _shares: Tensor

    def __init__(self, builder: Builder, spec: MixedSpec) -> None:
        super().__init__(builder)
        weights = builder.weights
        count = spec.streams
        self._spec = spec

        def mixer(name: str, logits: int, scales: int) -> Mixer:
            return Mixer(
                projection=weights.plain([f"{name}_fn"], (logits, count * self._hidden), "matrix", torch.float32),
                scales=weights.plain([f"{name}_scale"], (scales,), "norm", torch.float32),
                bias=weights.plain([f"{name}_base"], (logits,), "bias", torch.float32),
            )

        self._mixers: list[Mixer | None] = []
        norms = []
        for layer in builder.model.layers:
            for name, sublayer in zip(spec.mixers, layer.sublayers, strict=True):
                self._mixers.append(mixer(f"{layer.name}.{name}", logits=count * (2 + count), scales=3))
                norms.append(f"{layer.name}.{sublayer.norm}")
        self._mixers.append(mixer(spec.final_mixer, logits=count, scales=1) if spec.final_mixer else None)
        self._norms = [weights.plain([f"{name}.weight"], (self._hidden,), "norm") for name in (*norms, spec.final_norm)]

    def begin(self, batch: Batch, embeddings: Tensor) -> None:
        super().begin(batch, embeddings)
        self._shares = embeddings.new_empty(len(embeddings), 1 + self._count, self._count, dtype=torch.float32)

    def read(self, batch: Batch, block: int) -> Tensor:
        mix = MixStreams(
            streams=self._streams,
            result=self._unadded,
            shares=self._shares,
            mixer=self._mixers[block],
            weight=self._norms[block],
            eps=self._spec.eps,
            mixing_eps=self._spec.mixing_eps,
            iterations=self._spec.iterations,
        )
        self._unadded = None
        return batch.run(mix)

    def end(self) -> None:
        super().end()
        del self._shares
