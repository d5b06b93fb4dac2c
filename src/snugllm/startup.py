"""The steps from a model's name to a running engine, ordered so that mistakes show before anything slow."""

import os
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

import torch

from snugllm.checkpoint.quantisation import refuse_undeclared
from snugllm.checkpoint.shards import StoredTensor, list_tensors, tensor_names
from snugllm.checkpoint.source import LocalSource, find_model
from snugllm.console import warn
from snugllm.kernels import native
from snugllm.memory.arena import Arena
from snugllm.memory.sources import Parameter
from snugllm.models import read_model
from snugllm.planner.caveats import unserved
from snugllm.planner.planner import make_plan
from snugllm.planner.probe import probe, suppose
from snugllm.program.program import Program
from snugllm.quotas import usable_cores
from snugllm.runtime.engine import Engine
from snugllm.runtime.matching import leftovers, match, require_names
from snugllm.spec.errors import BadInputError, SnugError
from snugllm.spec.machine import Gpu
from snugllm.spec.model import ModelSpec
from snugllm.spec.options import Options


class Startup:
    """Making one plans the model, and reads no weights. One that is `checked` can `load`."""

    def __init__(self, model: str | os.PathLike[str], options: Options, absent: Gpu | None = None) -> None:
        """With an `absent` GPU, the plan is for that one, and only good for reading."""
        self.source = find_model(os.fspath(model))
        self._options = options
        spec = self._describe()
        self.plan = make_plan(self.source.name, spec, suppose(absent, options) if absent else probe(options), options)

    @classmethod
    def checked(cls, model: str | os.PathLike[str], options: Options) -> "Startup":
        if reason := unserved(options):
            raise BadInputError(reason)
        startup = cls(model, options)
        startup._check()
        return startup

    def _check(self) -> None:
        """Refuse a model that does not fit, and what shows of a bad checkpoint without a download."""
        self.plan.require_fit()
        if isinstance(self.source, LocalSource):
            _ = self._stored
        elif self._options.load_format != "dummy" and self._names:
            require_names(self._parameters(), set(map(self.plan.model.own_name, self._names)))
        for warning in self.plan.warnings:
            warn(warning)

    def load(self) -> Engine:
        native.set_threads(self._options.cpu_threads)
        torch.set_num_threads(self._options.cpu_threads or min(torch.get_num_threads(), usable_cores()))
        try:
            return Engine(self.plan, self._stored)
        except torch.OutOfMemoryError as error:
            raise SnugError(
                "The GPU ran out of memory during start-up, although the plan fitted. If another program took "
                "memory meanwhile, stop it or lower --gpu-memory-utilization."
            ) from error

    def _describe(self) -> ModelSpec:
        """From the config and, if that speaks of quantisation, the names of the checkpoint's tensors."""
        model = read_model(self.source.config(self._options.hf_overrides))
        if self._options.load_format == "dummy":
            return model
        if not model.quantisation.schemes:
            refuse_undeclared(self.source)
        elif self._names:
            tensors = frozenset(map(model.own_name, self._names))
            return replace(model, quantisation=replace(model.quantisation, tensors=tensors))
        return model

    @cached_property
    def _names(self) -> Collection[str] | None:
        return tensor_names(self.source)

    def _parameters(self) -> list[Parameter]:
        return Program(self.plan.model, self.plan.limits, Arena(torch.device("meta"))).weights.parameters

    @cached_property
    def _stored(self) -> dict[str, StoredTensor] | None:
        if self._options.load_format == "dummy":
            return None
        model = self.plan.model
        stored = {model.own_name(name): tensor for name, tensor in list_tensors(self.source).items()}
        parameters = self._parameters()
        match(parameters, stored)
        if unused := leftovers(model, parameters, stored):
            warn(f"The model has no use for {len(unused)} of the checkpoint's tensors, such as {unused[0]}.")
        return stored
