"""EAGLE-3 is one Llama layer, with a head for the likelier tokens alone.

Its states are a projection of three of the model's residuals. Its attention reads an embedding and a state, joined.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from snugllm.model.batch import Batch
from snugllm.model.blocks.attention import QkNorm
from snugllm.model.builder import Builder
from snugllm.model.drafters.chain import ChainLayer, PreNormChain
from snugllm.model.drafters.drafter import DrafterSpec
from snugllm.model.drafters.parts import DraftVocabulary, DraftVocabularySpec, Features, Norm, NormStyle
from snugllm.model.drafters.reading import DrafterFiles
from snugllm.model.projection import Projection
from snugllm.model.readers.attention import read_attention
from snugllm.model.readers.mlp import read_mlp
from snugllm.model.readers.model import read_eps
from snugllm.model.vocabulary import Vocabulary

_LAYER = "layers.0"
_TAPS = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True, kw_only=True)
class Eagle3Spec(DrafterSpec):
    method = "eagle3"
    usual_drafts = 3

    hidden_size: int
    layer: ChainLayer
    vocabulary: DraftVocabularySpec
    taps: tuple[int, ...]  # the layers whose inputs it reads. With none, its states are the model's last.
    norms_features: bool  # all of them together, before the projection
    norms_each_feature: bool
    norms_residual: bool  # whether the residual starts as the state after its norm

    def build(self, builder: Builder, vocabulary: Vocabulary) -> "Eagle3":
        return Eagle3(builder, self, vocabulary)


def read(files: DrafterFiles) -> Eagle3Spec:
    config = files.config
    extra = config.section("eagle_config")
    if (
        config.count("num_hidden_layers", 1) > 1
        or config.only("kv_lora_rank")
        or files.has("mask_hidden", usually=False)
    ):
        raise config.unsupported("several layers, latent attention or parallel drafting in EAGLE-3")
    hidden = files.read_hidden_size()
    eps = read_eps(config)
    has_qk_norm = files.has(f"{_LAYER}.self_attn.q_norm.weight", usually=config.get("model_type", str, "") == "qwen3")
    attention = read_attention(config, "self_attn", qk_norm=QkNorm("head", eps) if has_qk_norm else None)
    count = len(files.model.layers)
    taps = config.get(_TAPS, list[int], []) or extra.get(_TAPS, list[int], []) or [2, count // 2, count - 3]
    reads_residuals = extra.get("use_aux_hidden_state", bool, True)
    if not reads_residuals and hidden != files.model.hidden_size:
        raise config.error("a drafter without use_aux_hidden_state must have the model's hidden size")
    return Eagle3Spec(
        hidden_size=hidden,
        layer=ChainLayer(
            name=_LAYER,
            attention=replace(attention, input_size=2 * hidden),
            mlp=read_mlp(config, "mlp", bias=config.get("mlp_bias", bool, False)),
            norms=NormStyle(eps),
            final_norm="norm",
            passes_on_norm=config.get("norm_output", bool, False),
        ),
        vocabulary=files.read_vocabulary(usually_has_head=True),
        taps=files.check_layers(taps) if reads_residuals else (),
        norms_features=extra.get("norm_before_fc", bool, config.get("norm_before_fc", bool, False)),
        norms_each_feature=config.get("fc_norm", bool, False),
        norms_residual=config.get("norm_before_residual", bool, files.is_speculators),
    )


class Eagle3(PreNormChain):
    def __init__(self, builder: Builder, spec: Eagle3Spec, vocabulary: Vocabulary) -> None:
        norms = spec.layer.norms
        own = builder.for_drafter(spec.hidden_size, spec.quantisation)
        features = Features(builder, spec.taps)
        super().__init__(own, spec.layer, features, DraftVocabulary(own, spec.vocabulary, vocabulary))
        self._norms_residual = spec.norms_residual
        self._embedding_norm = Norm(own, f"{_LAYER}.input_layernorm", norms)
        self._state_norm = Norm(own, f"{_LAYER}.hidden_norm", norms)
        self._projection = Projection(own.weights, {"fc": spec.hidden_size}, features.width) if spec.taps else None
        self._features_norm = None
        if spec.taps and spec.norms_features:
            self._features_norm = Norm(own, "input_norm", norms, features.width)
        normed = range(len(spec.taps) if spec.norms_each_feature else 0)
        self._feature_norms = [Norm(own, f"fc_norm.{index}", norms, builder.model.hidden_size) for index in normed]

    def state_of(self, batch: Batch, features: Tensor) -> Tensor:
        if self._features_norm:
            features = self._features_norm(batch, features)
        if self._feature_norms:
            parts = zip(self._feature_norms, features.chunk(len(self._feature_norms), dim=1), strict=True)
            features = torch.cat(
                [norm(batch, part.clone(memory_format=torch.contiguous_format)) for norm, part in parts], dim=1
            )
        return self._projection(batch.run, features) if self._projection else features

    def join(self, batch: Batch, embeddings: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        normed = self._state_norm(batch, states)
        x = torch.cat([self._embedding_norm(batch, embeddings), normed], dim=1)
        return x, normed if self._norms_residual else states
