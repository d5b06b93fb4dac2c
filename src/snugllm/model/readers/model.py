"""These read the config fields of a whole model. Defaults are those of transformers."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from snugllm.checkpoint.config import Config
from snugllm.checkpoint.quantisation import read_quantisation
from snugllm.model.blocks.rotary import NoRope, RopeSpec, Yarn
from snugllm.model.spec import BlockSpec, Layer, ModelSpec, StreamSpec, Sublayer
from snugllm.spec.formats import DTYPES, DType

TEXT_MODEL_NAMES = (("model.language_model.", "model."), ("language_model.", ""))
"""Beside a vision tower, a text model's names start in either of these ways. This is its `ModelSpec.renamed`."""

_VISION = ("model.visual.", "visual.")
_MOST_LAYERS = 1000
_DRAFT_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules")


def layer_indices(config: Config) -> range:
    return range(config.count("num_hidden_layers", most=_MOST_LAYERS))


def usual_layer(index: int, attention: BlockSpec, feed_forward: BlockSpec) -> Layer:
    """Return a layer of these two blocks, each after its norm, with the names that Llama gave them."""
    return Layer(
        name=f"model.layers.{index}",
        sublayers=(
            Sublayer(norm="input_layernorm", block=attention),
            Sublayer(norm="post_attention_layernorm", block=feed_forward),
        ),
    )


def read_eps(config: Config, default: float = 1e-6) -> float:
    return config.positive("rms_norm_eps", default)


def read_decoder(
    config: Config,
    layers: Sequence[Layer],
    stream: StreamSpec,
    rope: RopeSpec | NoRope,
    *,
    embedding: str = "model.embed_tokens.weight",
    head: str = "lm_head.weight",
) -> ModelSpec:
    """Return the model that has these layers. Its `rope` may lengthen its context."""
    dtype = _read_dtype(config)
    positions = config.count("max_position_embeddings")
    if isinstance(rope.scaling, Yarn):  # People add it to a config and leave the length as it was.
        positions = max(positions, int(rope.scaling.factor * rope.scaling.original_positions))
    return ModelSpec(
        family=config.get("model_type", str),
        dtype=dtype,
        cache_dtype=dtype,
        vocab_size=config.count("vocab_size"),
        hidden_size=config.count("hidden_size"),
        max_positions=positions,
        layers=tuple(layers),
        stream=stream,
        embedding=embedding,
        head=head,
        tied_embeddings=config.get("tie_word_embeddings", bool, False),
        quantisation=read_quantisation(config),
        skipped=_draft_layers(config, layers),
    )


def with_text_names(model: ModelSpec, towers: tuple[str, ...] = _VISION) -> ModelSpec:
    """Return the model, for a checkpoint that may also have `towers`, whose names start so."""
    return replace(model, renamed=TEXT_MODEL_NAMES, skipped=model.skipped + towers)


def with_vision(read_text: Callable[[Config], ModelSpec]) -> Callable[[Config], ModelSpec]:
    """Return the reader of a config that has such a model as its `text_config`."""
    return lambda config: replace(read_text(config.inner("text_config")), family=config.get("model_type", str))


def _draft_layers(config: Config, layers: Sequence[Layer]) -> tuple[str, ...]:
    """Return the names of multi-token prediction's layers, whose numbers follow those of the model's own."""
    count = min(config.get(config.spelling(*_DRAFT_LAYERS), int, 0), _MOST_LAYERS)
    stem, _, _ = layers[-1].name.rpartition(".")
    return tuple(f"{stem}.{index}." for index in range(len(layers), len(layers) + count))


def _read_dtype(config: Config) -> DType:
    name = config.get(config.spelling("dtype", "torch_dtype"), str, "bfloat16")
    for dtype in DTYPES:
        if dtype == name:
            return dtype
    raise config.unsupported(f"weights of type {name}")
