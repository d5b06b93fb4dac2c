"""A machine is the hardware and the installation that a plan is made for."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from snugllm.spec.errors import BadInputError

_OLDEST_CUDA_ARCH = 80
_HOPPER_SHARED_MEMORY = 227 * 1024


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
    arithmetic: int | None = None  # its maker's dense 16-bit FLOP/s, where known

    @property
    def has_triton(self) -> bool:
        """Without a backend of Triton's, only memory can be planned."""
        return re.fullmatch(r"sm_\d{2,3}|gfx[0-9a-f]{3,4}", self.arch) is not None

    @property
    def is_nvidia(self) -> bool:
        return self.arch.startswith("sm_")

    @property
    def is_whole_hopper(self) -> bool:
        """The libraries' fast kernels need sm_90, and take all of its shared memory."""
        return self.arch == "sm_90" and self.shared_memory >= _HOPPER_SHARED_MEMORY

    @property
    def has_warp_group_matmuls(self) -> bool:
        """Such instructions take their left side from registers, and their right side from shared memory."""
        return self.arch == "sm_90"

    @property
    def overlaps_launches(self) -> bool:
        """On such a GPU, a kernel can start before the one ahead of it has ended."""
        return self.is_nvidia and self._capability >= 90

    @property
    def fp8(self) -> Literal["e4m3fn", "e4m3fnuz"] | None:
        """Its matrix instructions take this 8-bit float."""
        if self.is_nvidia:
            return "e4m3fn" if self._capability >= 89 else None
        if self.arch == "gfx942":
            return "e4m3fnuz"
        return "e4m3fn" if self.arch.startswith(("gfx95", "gfx12")) else None

    def require_recent(self) -> None:
        if self.is_nvidia and self._capability < _OLDEST_CUDA_ARCH:
            raise BadInputError(
                f"{self.name} is {self.arch}, and Triton needs sm_{_OLDEST_CUDA_ARCH} or later. Use --device cpu."
            )

    @property
    def _capability(self) -> int:
        return int(self.arch.removeprefix("sm_"))


@dataclass(frozen=True)
class Speeds:
    """These are the rates, per second, at which the host serves weights that live in its memory."""

    bus: float  # bytes copied to the GPU
    ram: float  # bytes of weights read by the CPU's kernels
    arithmetic: float  # their multiply-adds
    measured: bool = False
    beside_bus: float = 0.0  # the further bytes that RAM gives if the bus reads too. Most desktops have none to spare.


@dataclass(frozen=True)
class Machine:
    """The planner knows nothing of its surroundings but this."""

    gpu: Gpu | None  # None runs the model on the CPU
    host_memory: int  # what this process may still use
    gpus: int | None = None  # if the machine was probed
    described: bool = False  # whether it is another than the one at hand
    cores: int = 1  # that this process may use
    has_native: bool = True  # whether Snug was installed with its C++ library
    gpus_sharing_ram: int = 1  # Those that this server does not use may have servers of their own.
    pins_memory: bool = True  # whether its GPU's driver can pin much RAM, which kernels can then reach
    speeds: Speeds | None = None  # if they have been measured
    absent_libraries: tuple[tuple[str, str], ...] = (("flashinfer", "it is not installed"),)  # each with the reason
    faults: tuple[tuple[str, str], ...] = ()  # libraries that were tried on its GPU and failed, each with the reason
    tuned_tiles: Mapping[str, Mapping[str, bool | int]] = field(default_factory=dict)  # by `Launch.key`

    @property
    def probed(self) -> bool:
        return self.gpus is not None
