"""The libraries' kernels by the work that they take, and those that a plan chose."""

from collections.abc import Mapping
from dataclasses import dataclass

from snugllm.model.libraries import cudnn, flashinfer
from snugllm.model.libraries.kernel import HostTable, Kernel, Setting
from snugllm.spec.libraries import Phase
from snugllm.spec.model import AttentionSpec, LatentSpec
from snugllm.spec.step import SHORT_STEP, StepShape

KERNELS: Mapping[tuple[type, Phase], tuple[type[Kernel], ...]] = {
    (AttentionSpec, "decode"): (flashinfer.PagedDecode,),
    (AttentionSpec, "prefill"): (flashinfer.PagedPrefill, cudnn.Squares),
    (LatentSpec, "decode"): (flashinfer.Absorbed,),
    (LatentSpec, "prefill"): (flashinfer.Squares, cudnn.Squares),
}
"""Fastest first."""


@dataclass(frozen=True)
class LibraryKernels:
    """One rank's. None leaves the work to Triton."""

    decode: Kernel | None = None
    prefill: Kernel | None = None
    short_steps: bool = False

    @classmethod
    def of(cls, setting: Setting) -> "LibraryKernels":
        def made(phase: Phase, library: str | None) -> Kernel | None:
            kinds = (kind for kind in KERNELS[type(setting.spec), phase] if kind.library == library)
            return next(kinds)(setting) if library else None

        chosen = setting.model.libraries
        used = chosen.short_steps or setting.limits.max_num_batched_tokens > SHORT_STEP
        return cls(made("decode", chosen.decode), made("prefill", chosen.prefill if used else None), chosen.short_steps)

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for kernel in (self.decode, self.prefill) if kernel]

    def prefill_for(self, shape: StepShape) -> Kernel | None:
        if self.prefill and shape.prefills and (self.short_steps or shape.tokens > SHORT_STEP):
            return self.prefill.for_step(shape)
        return None

    def prepare(self, table: HostTable, shape: StepShape) -> None:
        for kernel in (self.decode, self.prefill_for(shape)):
            if kernel:
                kernel.prepare(table, shape)
