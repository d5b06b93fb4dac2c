"""The launcher starts each launch with the tile that the plan names, and refuses any other.

Triton takes longer to find a kernel's binary than many kernels take to run. So only the first launch of each signature
goes through Triton, and the rest start its binary directly.
"""

import inspect
from collections.abc import Hashable
from typing import Any

from torch import Tensor

from snugllm.kernels.launch import Launch, Tile
from snugllm.planner.plan import Plan
from snugllm.spec.errors import OffPlanError
from snugllm.spec.machine import Gpu


class _Shortcut:
    """A shortcut starts the binary that Triton chose for a launch, for later launches of the same signature."""

    def __init__(self, launch: Launch, tile: Tile, binary: Any) -> None:
        self._tile = tile
        self._binary = binary
        # A binary takes every parameter in order, even its constants. No tensor is kept, so each can be freed.
        fixed = {**launch.constants, **tile}
        parameters = inspect.signature(launch.kernel.fn).parameters
        self._arguments = {name: fixed.get(name, parameter.default) for name, parameter in parameters.items()}

    def start(self, launch: Launch) -> None:
        grid = (*launch.grid(self._tile), 1, 1)[:3]
        self._binary[grid](*{**self._arguments, **launch.args}.values())


class PlannedLauncher:
    def __init__(self, plan: Plan, rank: int = 0) -> None:
        self.binaries: dict[str, Any] = {}  # by launch key
        self._gpu = plan.gpu
        self._planned = {key: launch for key, launch in plan.launches.items() if key in plan.rank_launches[rank]}
        self._shortcuts: dict[Hashable, _Shortcut] = {}  # by signature

    @property
    def gpu(self) -> Gpu:
        assert self._gpu, "Nothing is launched on the CPU"
        return self._gpu

    def __call__(self, launch: Launch) -> None:
        signature = _signature(launch)
        shortcut = self._shortcuts.get(signature)
        if shortcut:
            shortcut.start(launch)
        else:
            self._shortcuts[signature] = self._start_through_triton(launch)

    def require_all_loaded(self) -> None:
        """After warm-up, each launch of this rank has run, and took the shared memory that the planner saw."""
        for key, planned in self._planned.items():
            if key not in self.binaries:
                raise OffPlanError(f"Warm-up did not reach the launch {key}")
            shared = self.binaries[key].metadata.shared
            if shared != planned.shared_memory:
                raise OffPlanError(f"{key} takes {shared} bytes of shared memory, not {planned.shared_memory}")

    def _start_through_triton(self, launch: Launch) -> _Shortcut:
        key = launch.key
        if key not in self._planned:
            raise OffPlanError(f"The launch {key} was not planned")
        tile = self._planned[key].tile
        binary = launch.start(tile)
        if binary is not self.binaries.setdefault(key, binary):
            raise OffPlanError(f"The launch {key} was compiled a second time")
        return _Shortcut(launch, tile, binary)


def _signature(launch: Launch) -> Hashable:
    """Return all that a launch's tile, and Triton's choice of a binary, may depend on."""
    signature: list[Hashable] = [launch.kernel.fn, launch.size_class, *launch.constants.items(), *launch.args]
    for arg in launch.args.values():
        if isinstance(arg, Tensor):
            signature.append((arg.dtype, arg.data_ptr() % 16 == 0))
        elif isinstance(arg, int):
            signature.append((arg == 1, arg % 16 == 0, -(2**31) <= arg < 2**31))
        else:
            assert arg is None or isinstance(arg, float), "Triton may specialise on what is inside this argument"
            signature.append(arg is None)
    return tuple(signature)
