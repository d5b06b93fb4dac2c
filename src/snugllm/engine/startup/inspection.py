"""A checkpoint's files are inspected before its weights are read: for the planner, and then against the plan."""

import logging
from dataclasses import replace
from functools import cached_property

import torch

from snugllm.checkpoint.hub import NotCachedError
from snugllm.checkpoint.quantisation import refuse_undeclared
from snugllm.checkpoint.shards import StoredTensor, has_weights, list_tensors, needs_download, tensor_names
from snugllm.checkpoint.source import HubSource, ModelSource
from snugllm.model.builder import Builder
from snugllm.model.decoder import Decoder
from snugllm.model.families import read_model
from snugllm.model.memory.arena import Arena
from snugllm.model.spec import ModelSpec
from snugllm.model.weights.matching import CACHE_SCALES, leftovers, match, refuse_cache_scales, require_names
from snugllm.model.weights.sources import Parameter
from snugllm.planner.plan import Plan
from snugllm.spec.formats import PLAIN
from snugllm.spec.options import Options

logger = logging.getLogger(__name__)


class Checkpoint:
    """A checkpoint is a config with tensors, which go by the layers' names. Only `tensors` downloads weights."""

    def __init__(self, source: ModelSource, options: Options) -> None:
        self._source = source
        self._options = options
        self._is_dummy = options.load_format == "dummy"
        self._configured = read_model(source.config(options.hf_overrides))
        self._is_matched = False

    def describe(self) -> ModelSpec:
        """Return the config's model, corrected by the tensors, which decide what is quantised and what is tied."""
        model = self._configured
        if self._is_dummy:
            return model
        if not model.quantisation.schemes:
            refuse_undeclared(self._source)
        elif self._names:
            model = replace(model, quantisation=replace(model.quantisation, tensors=frozenset(self._names)))
        if self._has_cache_scales(model):
            model = replace(model, quantisation=replace(model.quantisation, scales_cache=True))
        if model.tied_embeddings and self._has_own_head(model):
            model = replace(model, tied_embeddings=False)
        return model

    def check(self, plan: Plan) -> list[str]:
        """Refuse what shows of a bad checkpoint without a download of weights, and return any warnings."""
        if self._is_dummy:
            return []
        if self._is_on_disk:
            return self._match(plan)
        if self._names:
            parameters = _parameters(plan)
            require_names(parameters, self._names)
            leftovers(plan.model, parameters, dict.fromkeys(self._names))
        elif plan.model.quantisation.scales_cache:
            refuse_cache_scales(plan.model, "as its config's kv_cache_scheme says")
        return []

    def require_weights(self) -> None:
        """Refuse a folder that only describes a model, which is enough for a plan."""
        if not self._is_dummy and not isinstance(self._source, HubSource):
            _ = self._headers

    def tensors(self, plan: Plan) -> dict[str, StoredTensor] | None:
        """Return the tensors, downloaded and checked, or None for random weights."""
        if self._is_dummy:
            return None
        if not self._is_matched:
            for warning in self._match(plan):
                logger.warning(warning)
        return self._headers

    @property
    def unchecked(self) -> str | None:
        """This is a note on what `check` could not see."""
        if self._is_dummy or self._is_on_disk:
            return None
        if self._names:
            return "The weights are not here, so the tensors' names are checked, but not their shapes and types."
        return "The weights are not here, so their tensors are unchecked."

    def _match(self, plan: Plan) -> list[str]:
        stored = self._headers
        parameters = _parameters(plan)
        match(parameters, stored)
        unused = leftovers(plan.model, parameters, stored)
        self._is_matched = True
        if unused:
            return [f"The model has no use for {len(unused)} of the checkpoint's tensors, such as {unused[0]}."]
        return []

    def _has_cache_scales(self, model: ModelSpec) -> bool:
        """Look among the names where they are at hand. A Hub's index is not fetched for this alone."""
        if isinstance(self._source, HubSource) and not model.quantisation.schemes:
            return False
        return any(map(CACHE_SCALES.search, self._names or ()))

    def _has_own_head(self, model: ModelSpec) -> bool:
        """Tell whether a head is stored beside the embedding, and may differ. transformers would then use it."""
        names = self._names or ()
        if model.embedding not in names:
            return False
        if model.quantisation.format_of([model.head], usually_quantised=False) != PLAIN:
            return True
        if model.head not in names:
            return False
        # Ranks must come to one plan, whichever of their nodes have the model cached.
        caches_may_differ = isinstance(self._source, HubSource) and self._options.tensor_parallel_size > 1
        if caches_may_differ or not self._is_on_disk:
            return True
        return not self._headers[model.head].equals(self._headers[model.embedding])

    @cached_property
    def _is_on_disk(self) -> bool:
        try:
            return has_weights(self._source) and not needs_download(self._source)
        except NotCachedError:
            return False

    @cached_property
    def _names(self) -> dict[str, None] | None:
        """These are the tensors' names, in the checkpoint's order, if they can be had."""
        names = tensor_names(self._source)
        return dict.fromkeys(map(self._configured.own_name, names)) if names else None

    @cached_property
    def _headers(self) -> dict[str, StoredTensor]:
        return {self._configured.own_name(name): tensor for name, tensor in list_tensors(self._source).items()}


def _parameters(plan: Plan) -> list[Parameter]:
    """Return the whole model's parameters, on meta tensors."""
    builder = Builder(plan.model, plan.limits, Arena(torch.device("meta")))
    Decoder(builder)
    return builder.weights.parameters
