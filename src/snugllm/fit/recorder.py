"""The recorder checks anyone's Triton launches for a GPU that is not there."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from triton import knobs
from triton.runtime import Autotuner, JITFunction

from snugllm.fit.compiler import Footprint, measure
from snugllm.spec.catalogue import find_gpu
from snugllm.spec.errors import BadInputError
from snugllm.spec.machine import Gpu


@dataclass(frozen=True)
class RecordedLaunch(Footprint):
    """This is the footprint of one launch that `record` saw, with the kernel's name and its settings."""

    kernel: str
    settings: Mapping[str, Any]  # the numbers passed by keyword: block sizes, num_warps and the like


@contextmanager
def record(gpu: str | Gpu) -> Iterator[list[RecordedLaunch]]:
    """Inside the block, in every thread, Triton kernels are compiled for `gpu` and not run.

    Tensors may be on the meta device. An autotuned kernel gives one entry for each of its configurations.
    """
    target = find_gpu(gpu) if isinstance(gpu, str) else gpu
    target.require_recent()
    if not target.has_triton:
        raise BadInputError(f"Triton cannot compile for {target.name} ({target.arch}).")
    if knobs.runtime.interpret:
        raise BadInputError("Kernels cannot be compiled under TRITON_INTERPRET. Unset it.")
    launches: list[RecordedLaunch] = []

    def measure_launch(kernel: JITFunction, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        footprint = measure(kernel, args, kwargs, target)
        settings = {name: value for name, value in kwargs.items() if isinstance(value, int | float)}
        launches.append(RecordedLaunch(**vars(footprint), kernel=kernel.__name__, settings=settings))

    def measure_each_config(tuner: Autotuner, *args: Any, **kwargs: Any) -> None:
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        for config in tuner.prune_configs(kwargs):
            if config.pre_hook:  # It may give a tensor descriptor its block.
                config.pre_hook({**tuner.nargs, **kwargs, **config.all_kwargs()})
            tuner.fn.run(*args, **kwargs, **config.all_kwargs())
        tuner.nargs = None

    with patch.object(JITFunction, "run", measure_launch), patch.object(Autotuner, "run", measure_each_config):
        yield launches
