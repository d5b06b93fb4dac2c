"""DFlash is a few Qwen3 layers that fill a whole row of masked tokens in one pass, each token seeing all the others.

Before the row, every layer's keys and values come of one projection of the model's residuals.
"""

from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from snugllm.model.batch import Batch
from snugllm.model.blocks.attention import QkNorm
from snugllm.model.builder import Builder
from snugllm.model.decoder import Layers
from snugllm.model.drafters.drafter import Drafter, DrafterSpec
from snugllm.model.drafters.parts import DraftVocabulary, DraftVocabularySpec, Features, Norm, NormStyle
from snugllm.model.drafters.reading import DrafterFiles
from snugllm.model.parts import RememberingBlock
from snugllm.model.projection import Projection
from snugllm.model.readers.attention import read_attention
from snugllm.model.readers.mlp import read_mlp
from snugllm.model.readers.model import layer_indices, read_eps
from snugllm.model.slots import Slots
from snugllm.model.spec import Layer, Sublayer
from snugllm.model.streams.pre_norm import PreNormSpec
from snugllm.model.vocabulary import Vocabulary
from snugllm.spec.speculation import MOST_DRAFTS


@dataclass(frozen=True, kw_only=True)
class DflashSpec(DrafterSpec):
    method = "dflash"
    usual_drafts = MOST_DRAFTS

    hidden_size: int
    layers: tuple[Layer, ...]
    eps: float
    vocabulary: DraftVocabularySpec
    taps: tuple[int, ...]  # the model's layers whose inputs it reads
    mask_token: int
    is_causal: bool

    def build(self, builder: Builder, vocabulary: Vocabulary) -> "Dflash":
        return Dflash(builder, self, vocabulary)


def read(files: DrafterFiles) -> DflashSpec:
    config = files.config
    if files.is_speculators:
        own = config
        taps = config.get("aux_hidden_state_layer_ids", list[int])
    else:  # These name the layers whose results it reads.
        own = config.section("dflash_config")
        taps = [layer + 1 for layer in own.get("target_layer_ids", list[int])]
    has_sinks = own.get("attention_sink_bias", bool, config.get("add_swa_attention_sink_bias", bool, False))
    if has_sinks or own.get("use_swa", bool, False) or config.only("markov_rank") or not taps:
        raise config.unsupported("sinks, windows, a Markov head or no target layers in DFlash")
    hidden = files.read_hidden_size()
    vocabulary = files.read_vocabulary(usually_has_head=False)
    mask_token = own.get("mask_token_id", int)
    if not 0 <= mask_token < files.model.vocab_size:
        raise files.mismatch(f"its mask token is {mask_token:,}, and the model has {files.model.vocab_size:,} tokens")
    eps = read_eps(config)
    sublayers = (
        Sublayer("input_layernorm", read_attention(config, "self_attn", qk_norm=QkNorm("head", eps), theta=1e6)),
        Sublayer("post_attention_layernorm", read_mlp(config, "mlp")),
    )
    block_size = own.count("block_size", config.count("block_size", 1 + MOST_DRAFTS))
    if block_size == 1:
        raise config.error("a block_size of 1 has no room for a draft")
    return DflashSpec(
        drafts=min(block_size - 1, MOST_DRAFTS),
        hidden_size=hidden,
        layers=tuple(Layer(f"layers.{index}", sublayers) for index in layer_indices(config)),
        eps=eps,
        vocabulary=vocabulary,
        taps=files.check_layers(taps),
        mask_token=mask_token,
        is_causal=own.get("causal", bool, False),
    )


class Dflash(Drafter):
    def __init__(self, builder: Builder, spec: DflashSpec, vocabulary: Vocabulary) -> None:
        own = builder.for_drafter(spec.hidden_size, spec.quantisation)
        own.model = replace(own.model, layers=spec.layers, stream=PreNormSpec(spec.eps, final_norm="norm"))
        self.parameters = own.weights.parameters
        self._spec = spec
        self._features = Features(builder, spec.taps)
        self._projection = Projection(own.weights, {"fc": spec.hidden_size}, self._features.width)
        self._context_norm = Norm(own, "hidden_norm", NormStyle(spec.eps))
        self._layers = Layers(own)
        self._attentions = [RememberingBlock.of(each.block) for each in self._layers.blocks[::2] if each.block]
        self._vocabulary = DraftVocabulary(own, spec.vocabulary, vocabulary)

    def tap(self, layers: Layers) -> None:
        self._features.tap(layers)

    def follow(self, batch: Batch, slots: Slots) -> None:
        context = self._context_norm(batch, self._projection(batch.run, self._features.of_step(batch)))
        for attention in self._attentions:
            attention.remember(batch, context)

    def propose(self, batch: Batch, slots: Slots, scratch: Tensor) -> None:
        """The row writes keys of its own, which `follow` will replace."""
        bucket = batch.bucket
        drafts = slots.drafts[: bucket.rows, : bucket.drafts].fill_(self._spec.mask_token)
        slots.place(batch, is_causal=self._spec.is_causal)
        hidden = self._layers(batch, partial(self._vocabulary.embed, batch, batch.inputs.tokens))
        drafts.copy_(self._vocabulary.likeliest(batch, hidden, scratch).view(bucket.rows, -1)[:, 1:])
