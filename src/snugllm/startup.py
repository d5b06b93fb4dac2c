"""The steps from a model's name to a running engine, ordered so that mistakes show before anything slow."""

import os
from dataclasses import replace
from functools import cached_property

import torch

from snugllm.checkpoint.quantisation import refuse_undeclared
from snugllm.checkpoint.shards import StoredTensor, list_tensors, tensor_names
from snugllm.checkpoint.source import LocalSource, ModelSource, find_model
from snugllm.console import warn
from snugllm.memory.arena import Arena
from snugllm.memory.weights import Parameter
from snugllm.models import read_model
from snugllm.planner.planner import make_plan
from snugllm.planner.probe import probe
from snugllm.program.program import Program
from snugllm.runtime.engine import Engine
from snugllm.runtime.matching import leftovers, match, require_names
from snugllm.spec.errors import SnugError
from snugllm.spec.model import ModelSpec
from snugllm.spec.options import Options


def describe_model(source: ModelSource, options: Options) -> ModelSpec:
    """From the config and, if that speaks of quantisation, the names of the checkpoint's tensors."""
    model = read_model(source.config(options.hf_overrides))
    if options.load_format == "dummy":
        return model
    if not model.quantisation.schemes:
        refuse_undeclared(source)
    elif names := tensor_names(source):
        return replace(model, quantisation=replace(model.quantisation, tensors=frozenset(map(model.own_name, names))))
    return model


class Startup:
    """Making one plans the model, and reads no weights. Then `check`, and then `load`."""

    def __init__(self, model: str | os.PathLike[str], options: Options) -> None:
        self.source = find_model(os.fspath(model))
        self.plan = make_plan(self.source.name, describe_model(self.source, options), probe(options), options)
        self._options = options

    def check(self) -> None:
        """Refuse a model that does not fit, and what shows of a bad checkpoint without a download."""
        self.plan.require_fit()
        if isinstance(self.source, LocalSource):
            _ = self._stored
        elif self._options.load_format != "dummy" and (names := tensor_names(self.source)):
            require_names(self._parameters(), set(map(self.plan.model.own_name, names)))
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
