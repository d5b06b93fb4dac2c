"""The architectures with several residual streams share these keys and tensors."""

from gguf import Keys

from snugllm.checkpoint.gguf import fields
from snugllm.checkpoint.gguf.fields import Fields
from snugllm.checkpoint.gguf.metadata import Metadata

SECTION = "{arch}.hyper_connection"
COUNT = f"{SECTION}.count"
COMPRESS_RATIOS = "{arch}.attention.compress_ratios"
"""This key gives, for each layer, the tokens in a group that has one key, or else 0."""

MIXER_PARTS = ("fn", "base", "scale")
MIXER_NAMES = {f"hc_{block}_{part}.weight": f"hc_{block}_{part}" for block in ("attn", "ffn") for part in MIXER_PARTS}

_ITERATIONS = f"{SECTION}.sinkhorn_iterations"
_EPS = f"{SECTION}.epsilon"


def refuse_other_streams(metadata: Metadata, *understood: str) -> None:
    """Refuse any key of the streams, other than their count and these."""
    fields.refuse_other_keys(metadata, SECTION, (COUNT, *understood), "another kind of residual streams")


def mixed(metadata: Metadata) -> Fields:
    """Return the fields of streams that each token mixes anew."""
    refuse_other_streams(metadata, _ITERATIONS, _EPS)
    return {
        "hc_mult": metadata.get(COUNT, int),
        "hc_sinkhorn_iters": metadata.get(_ITERATIONS, int),
        "hc_eps": metadata.get(_EPS, float),
    }


def swiglu_limit(metadata: Metadata) -> float:
    """Return the limit of every MLP. The file has one for each layer's routed experts, and one for its other MLP."""
    routed = Keys.LLM.SWIGLU_CLAMP_EXP
    if routed not in metadata:
        raise metadata.unsupported(f"SwiGLU without a limit in this architecture ({metadata.spelling(routed)})")
    limit = fields.by_layer(metadata, routed, float)[0]
    for key in (routed, Keys.LLM.SWIGLU_CLAMP_SHEXP):
        if key in metadata and (limit <= 0 or set(fields.by_layer(metadata, key, float)) != {limit}):
            raise metadata.unsupported(f"limits on SwiGLU that differ or are off ({metadata.spelling(key)})")
    return limit
