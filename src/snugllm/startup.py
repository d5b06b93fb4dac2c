"""The steps from a model's name to a running engine, ordered so that mistakes show before anything slow."""

import os
from functools import cached_property

import torch

from snugllm.checkpoint.shards import StoredTensor, list_tensors
from snugllm.checkpoint.source import LocalSource, find_model
from snugllm.console import warn
from snugllm.memory.arena import Arena
from snugllm.models import read_model
from snugllm.planner.planner import make_plan
from snugllm.planner.probe import probe
from snugllm.program.program import Program
from snugllm.runtime.engine import Engine
from snugllm.runtime.loader import match
from snugllm.spec.errors import SnugError
from snugllm.spec.options import Options


class Startup:
    """Making one plans the model, from its config alone. Then `check`, and then `load`."""

    def __init__(self, model: str | os.PathLike[str], options: Options) -> None:
        self.source = find_model(os.fspath(model))
        spec = read_model(self.source.config(options.hf_overrides))
        self.plan = make_plan(self.source.name, spec, probe(options), options)
        self._options = options

    def check(self) -> None:
        """Refuse a model that does not fit, and a folder whose weights would not load."""
        self.plan.require_fit()
        if isinstance(self.source, LocalSource):
            _ = self._stored
        for warning in self.plan.warnings:
            warn(warning)

    def load(self) -> Engine:
        try:
            return Engine(self.plan, self._stored)
        except torch.OutOfMemoryError as error:
            raise SnugError(
                "The GPU ran out of memory during start-up, although the plan fitted. If another program took "
                "memory meanwhile, stop it or lower --gpu-memory-utilization."
            ) from error

    @cached_property
    def _stored(self) -> dict[str, StoredTensor] | None:
        if self._options.load_format == "dummy":
            return None
        stored = list_tensors(self.source)
        parameters = Program(self.plan.model, self.plan.limits, Arena(torch.device("meta"))).weights.parameters
        used = match(parameters, stored)
        known = {layout[0].name for parameter in parameters for layout in parameter.layouts}
        if unused := [name for name in stored if name not in used and name not in known]:
            warn(f"The model has no use for {len(unused)} of the checkpoint's tensors, such as {unused[0]}.")
        return stored
