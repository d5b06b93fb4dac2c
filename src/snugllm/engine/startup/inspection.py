"""A checkpoint's files are inspected before its weights are read: for the planner, and then against the plan."""

import logging
from dataclasses import replace

import torch

from snugllm.checkpoint.gguf.layer import unexplained
from snugllm.checkpoint.quantisation import read_own_file
from snugllm.checkpoint.source import GgufSource, HubSource, ModelSource
from snugllm.checkpoint.stored import StoredTensor
from snugllm.engine.startup.listing import Listing
from snugllm.model.builder import Builder
from snugllm.model.decoder import Decoder
from snugllm.model.families import read_model
from snugllm.model.memory.arena import Arena
from snugllm.model.spec import ModelSpec
from snugllm.model.weights.matching import leftovers, match, require_names
from snugllm.model.weights.sources import Parameter
from snugllm.planner.plan import Plan
from snugllm.spec.formats import PLAIN
from snugllm.spec.options import Options
from snugllm.spec.quantisation import Quantisation

logger = logging.getLogger(__name__)

_CACHE_SCALES = (".k_scale", ".v_scale")  # Only an fp8 KV cache takes them.


class Checkpoint:
    """A checkpoint is a config with tensors, which go by the layers' names. Only `tensors` downloads weights."""

    def __init__(self, source: ModelSource, options: Options) -> None:
        self._source = source
        self._options = options
        self._is_dummy = options.load_format == "dummy"
        self._configured = read_model(source.config(options.hf_overrides))
        self._listing = Listing(source, self._configured.renamed)
        self._is_matched = False

    def describe(self) -> ModelSpec:
        """Return the config's model, corrected by the tensors, which decide what is quantised and what is tied."""
        model = replace(self._configured, quantisation=self._quantisation())
        if model.tied_embeddings and self._has_own_head(model):
            model = replace(model, tied_embeddings=False)
        return model

    def check(self, plan: Plan) -> list[str]:
        """Refuse what shows of a bad checkpoint without a download of weights, and return any warnings."""
        if self._is_dummy:
            return []
        if self._listing.is_on_disk:
            return self._match(plan)
        if self._listing.names:
            parameters = _parameters(plan)
            require_names(parameters, self._listing.names)
            leftovers(plan.model, parameters, dict.fromkeys(self._listing.names))
        return []

    def require_weights(self) -> None:
        """Refuse a folder that only describes a model, which is enough for a plan."""
        if not self._is_dummy:
            self._listing.require_weights()

    def tensors(self, plan: Plan) -> dict[str, StoredTensor] | None:
        """Return the tensors, downloaded and checked, or None for random weights."""
        if self._is_dummy:
            return None
        if not self._is_matched:
            for warning in self._match(plan):
                logger.warning(warning)
        return self._listing.headers

    @property
    def unchecked(self) -> str | None:
        """This is a note on what `check` could not see."""
        if self._is_dummy or self._listing.is_on_disk:
            return None
        if self._listing.names:
            return "The weights are not here, so the tensors' names are checked, but not their shapes and types."
        return "The weights are not here, so their tensors are unchecked."

    def _match(self, plan: Plan) -> list[str]:
        stored = self._listing.headers
        parameters = _parameters(plan)
        match(parameters, stored)
        unused = leftovers(plan.model, parameters, stored)
        self._is_matched = True
        return _warnings(unused)

    def _quantisation(self) -> Quantisation:
        """Add the tensors' names where they matter. A Hub's index is not fetched for a 16-bit model and cache."""
        quantisation = self._configured.quantisation
        if quantisation == Quantisation():  # ModelOpt may leave only its name in the config.
            quantisation = read_own_file(self._source)
        names_matter = quantisation.schemes or self._options.kv_cache_dtype != "auto"
        if names_matter and not self._is_dummy and self._listing.names:
            quantisation = replace(quantisation, tensors=frozenset(self._listing.names))
        return replace(quantisation, renamed=self._configured.renamed)

    def _has_own_head(self, model: ModelSpec) -> bool:
        """Tell whether a head is stored beside the embedding, and may differ. transformers would then use it."""
        names = () if self._is_dummy else self._listing.names or ()
        if names and model.embedding not in names:
            return False
        if model.quantisation.format_of([model.head], usually_quantised=False) != PLAIN:
            return True
        if model.head not in names:
            return False
        # Ranks must come to one plan, whichever of their nodes have the model cached.
        caches_may_differ = isinstance(self._source, HubSource) and self._options.tensor_parallel_size > 1
        if caches_may_differ or not self._listing.is_on_disk:
            return True
        return not self._listing.headers[model.head].equals(self._listing.headers[model.embedding])


class GgufCheckpoint(Checkpoint):
    """GGUF's headers are always at hand, and they alone say how each tensor is quantised, even for random weights."""

    def __init__(self, source: GgufSource, options: Options) -> None:
        super().__init__(source, options)
        self._stored = source.model.tensors

    def check(self, plan: Plan) -> list[str]:
        return [] if self._is_dummy else self._match(plan)

    def require_weights(self) -> None:
        """There is nothing to refuse, since a file that lacks its weights has been refused as truncated."""

    @property
    def unchecked(self) -> str | None:
        return None

    def _match(self, plan: Plan) -> list[str]:
        """Refuse any tensor that is left over in a layer, since the converter writes only those that count."""
        used = {each.source.name for each in match(_parameters(plan), self._stored)}
        unused = [name for name in self._stored if name not in used and not name.endswith(_CACHE_SCALES)]
        layers = tuple(f"{layer.name}." for layer in plan.model.layers)
        for name in unused:
            if name.startswith(layers):
                raise unexplained(name, self._source.name)
        self._is_matched = True
        return _warnings(unused)

    def _quantisation(self) -> Quantisation:
        return Quantisation.of_types({name: tensor.dtype for name, tensor in self._stored.items()})


def open_checkpoint(source: ModelSource, options: Options) -> Checkpoint:
    return GgufCheckpoint(source, options) if isinstance(source, GgufSource) else Checkpoint(source, options)


def _warnings(unused: list[str]) -> list[str]:
    if unused:
        return [f"The model has no use for {len(unused)} of the checkpoint's tensors, such as {unused[0]}."]
    return []


def _parameters(plan: Plan) -> list[Parameter]:
    """Return the whole model's parameters, on meta tensors."""
    builder = Builder(plan.model, plan.limits, Arena(torch.device("meta")))
    Decoder(builder)
    return builder.weights.parameters
