"""The hardware that a plan is made for."""

import re
from dataclasses import dataclass
from typing import Literal

from snugllm.spec.errors import BadInputError

_OLDEST_CUDA_ARCH = 80


@dataclass(frozen=True)
class Gpu:
    name: str  # for people only: no decision may depend on it
    arch: str  # as in sm_89 or gfx942
    shared_memory: int  # the most that one block may ask for
    multiprocessors: int
    memory: int
    free_memory: int
    bandwidth: int | None = None  # bytes a second, where known
    unified: bool = False  # whether its memory is the host's too

    @property
    def has_triton(self) -> bool:
        """Without a backend of Triton's, only memory can be planned."""
        return re.fullmatch(r"sm_\d{2,3}|gfx[0-9a-f]{3,4}", self.arch) is not None

    def require_recent(self) -> None:
        if self.arch.startswith("sm_") and int(self.arch.removeprefix("sm_")) < _OLDEST_CUDA_ARCH:
            raise BadInputError(
                f"{self.name} is {self.arch}, and Triton needs sm_{_OLDEST_CUDA_ARCH} or later. Use --device cpu."
            )

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel can start before the one ahead of it has ended."""
        return self.arch.startswith("sm_") and int(self.arch.removeprefix("sm_")) >= 90

    @property
    def fp8(self) -> Literal["e4m3fn", "e4m3fnuz"] | None:
        """The 8-bit float that its matrix instructions take."""
        if self.arch.startswith("sm_"):
            return "e4m3fn" if int(self.arch.removeprefix("sm_")) >= 89 else None
        if self.arch == "gfx942":
            return "e4m3fnuz"
        return "e4m3fn" if self.arch.startswith(("gfx95", "gfx12")) else None


@dataclass(frozen=True)
class Speeds:
    """Of the host, a second."""

    bus: float  # bytes copied to the GPU
    ram: float  # bytes of experts read by the CPU's kernels
    arithmetic: float  # their multiply-adds
    measured: bool = False


@dataclass(frozen=True)
class Machine:
    gpu: Gpu | None  # None runs the model on the CPU
    host_memory: int  # what this process may still use
    gpus: int | None = None  # if the machine was probed
    speeds: Speeds | None = None  # if they are settled. No two measurements agree, and ranks must.
    faults: tuple[tuple[str, str], ...] = ()  # libraries that were tried on its GPU and failed, and why

    @property
    def probed(self) -> bool:
        return self.gpus is not None
