"""This finds the drafter that `--speculative-config` asks for, and checks it before any weight is read."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from snugllm.checkpoint.config import Config
from snugllm.checkpoint.quantisation import read_quantisation
from snugllm.checkpoint.source import GgufSource, ModelSource, find_model
from snugllm.checkpoint.stored import StoredTensor
from snugllm.engine.startup.inspection import open_checkpoint
from snugllm.engine.startup.listing import Listing
from snugllm.model.drafters import dflash, eagle3, ngram
from snugllm.model.drafters.drafter import DrafterSpec
from snugllm.model.drafters.mtp import MtpSpec
from snugllm.model.drafters.reading import DrafterFiles
from snugllm.model.families import read_model
from snugllm.model.spec import ModelSpec
from snugllm.model.vocabulary import Vocabulary
from snugllm.model.weights.matching import match, require_names
from snugllm.model.weights.sources import Parameter
from snugllm.planner.survey import least_builder
from snugllm.spec.errors import BadInputError
from snugllm.spec.options import Options
from snugllm.spec.quantisation import Quantisation
from snugllm.spec.speculation import Speculation

_READERS = {"eagle3": eagle3.read, "dflash": dflash.read}
# These are how some checkpoints' names start, and the layers'.
_OTHER_NAMES = (("model.midlayer.", "layers.0."), ("midlayer.", "layers.0."), ("model.", ""))
_WITH_MTP = {"num_nextn_predict_layers": 1, "mtp_num_hidden_layers": 1}


class DrafterCheckpoint:
    """This class itself serves a drafter that has no weights. Only `fetch` and `tensors` download any."""

    def __init__(self, spec: DrafterSpec) -> None:
        self.spec = spec

    def check(self, model: ModelSpec) -> None:
        """Refuse what shows of a bad checkpoint without a download of weights."""

    def require_weights(self) -> None:
        """Refuse a folder that only describes a drafter, which is enough for a plan."""

    def fetch(self, model: ModelSpec) -> None:
        """Download the weights, and refuse those that would not load."""
        tensors = self.tensors()
        if tensors:
            match(_parameters(model, self.spec), tensors)

    def tensors(self) -> dict[str, StoredTensor]:
        return {}


class _InSafetensors(DrafterCheckpoint):
    def __init__(self, spec: DrafterSpec, listing: Listing) -> None:
        super().__init__(spec)
        self._listing = listing

    def check(self, model: ModelSpec) -> None:
        if self._listing.is_on_disk:
            match(_parameters(model, self.spec), self.tensors())
        elif self._listing.names:
            require_names(_parameters(model, self.spec), self._listing.names)

    def require_weights(self) -> None:
        self._listing.require_weights()

    def tensors(self) -> dict[str, StoredTensor]:
        return self._listing.headers


class _InGguf(DrafterCheckpoint):
    def __init__(self, spec: DrafterSpec, source: GgufSource) -> None:
        super().__init__(spec)
        self._source = source

    def check(self, model: ModelSpec) -> None:
        match(_parameters(model, self.spec), self._source.contents.mtp_tensors)

    def tensors(self) -> dict[str, StoredTensor]:
        self._source.download(self._source.names())
        return self._source.contents.mtp_tensors


def open_drafter(asked: Speculation, model: ModelSpec, source: ModelSource, options: Options) -> DrafterCheckpoint:
    """Return the drafter for a model, which comes from `source`. One that does not belong to it is refused."""
    if asked.method == "ngram":
        found = DrafterCheckpoint(ngram.read(asked))
    elif asked.method == "mtp":
        found = _open_mtp(asked, model, source, options)
    else:
        found = _open_own_checkpoint(asked, model, options)
    found.spec = replace(found.spec, drafts=asked.num_speculative_tokens or found.spec.drafts)
    if options.load_format == "dummy":
        return DrafterCheckpoint(found.spec)
    found.check(model)
    return found


def _open_mtp(asked: Speculation, model: ModelSpec, source: ModelSource, options: Options) -> DrafterCheckpoint:
    """The layer may come from another checkpoint of the same model, such as a GGUF file that has nothing else."""
    mtp = model.mtp
    if asked.model not in (None, source.name):
        mtp = read_model(source.config({**(options.hf_overrides or {}), **_WITH_MTP})).mtp
        source = find_model(asked.model or "", asked.revision)
    if mtp is None:
        raise _no_mtp(source)
    found: DrafterCheckpoint
    if isinstance(source, GgufSource):
        tensors = source.contents.mtp_tensors
        quantisation = Quantisation.of_types({name: tensor.dtype for name, tensor in tensors.items()})
        found = _InGguf(MtpSpec(mtp=mtp, quantisation=quantisation), source)
        names: Collection[str] | None = tensors
    else:
        quantisation = open_checkpoint(source, options).describe().quantisation
        listing = Listing(source, model.renamed)
        found = _InSafetensors(MtpSpec(mtp=mtp, quantisation=quantisation), listing)
        names = _names(listing, options)
    if names is not None and not any(name.startswith(mtp.prefix) for name in names):
        raise _no_mtp(source)
    return found


def _no_mtp(source: ModelSource) -> BadInputError:
    return BadInputError(
        f"{source.name} has no layer for multi-token prediction that Snug can use. In --speculative-config, give "
        "ngram as the method, or name a drafter's checkpoint as the model."
    )


def _open_own_checkpoint(asked: Speculation, model: ModelSpec, options: Options) -> DrafterCheckpoint:
    source = find_model(asked.model or "", asked.revision)
    if isinstance(source, GgufSource):
        raise BadInputError(f"{source.name} is in GGUF, from which Snug takes only mtp. Name a drafter in safetensors.")
    config = source.config(None)
    config = config.overridden(config.get("transformer_layer_config", dict[str, Any], {}))
    method = _method_of(config)
    if method not in _READERS or asked.method not in (None, method):
        wanted = asked.method or " or ".join(_READERS)
        raise BadInputError(
            f"{config.origin} is no config of a drafter for {wanted}. Correct --speculative-config's method or model."
        )
    listing = Listing(source, _OTHER_NAMES)
    stored = _names(listing, options)
    names = frozenset(stored) if stored else None
    spec = _READERS[method](DrafterFiles(config, names, model))
    quantisation = replace(read_quantisation(config), tensors=names, renamed=_OTHER_NAMES)
    return _InSafetensors(replace(spec, quantisation=quantisation), listing)


def _method_of(config: Config) -> str | None:
    """Tell a drafter's method from its config. Some of EAGLE-3's name plain Llama as their architecture."""
    if config.only("speculators_model_type"):
        return config.get("speculators_model_type", str)
    architectures = "".join(config.get("architectures", list[str], [])).lower()
    if config.only("dflash_config"):
        return "dflash"
    return "eagle3" if "eagle3" in architectures or config.only("draft_vocab_size") else None


def _names(listing: Listing, options: Options) -> Collection[str] | None:
    return None if options.load_format == "dummy" else listing.names


def _parameters(model: ModelSpec, spec: DrafterSpec) -> list[Parameter]:
    """Return the whole drafter's parameters, on meta tensors."""
    builder = least_builder(model)
    return list(spec.build(builder, Vocabulary.of(builder)).parameters)
