"""One short file a family, which reads its config into a `ModelSpec`, and the decoder that they share."""

from snugllm.checkpoint.config import Config
from snugllm.model.families import deepseek, glm, granite_moe, kimi_k25, llama, mixtral, qwen2, qwen3, qwen3_moe
from snugllm.spec.errors import BadInputError
from snugllm.spec.model import ModelSpec

FAMILIES = {
    "deepseek_v2": deepseek.read_v2,
    "deepseek_v3": deepseek.read_v3,
    "glm4_moe": glm.read,
    "glm4_moe_lite": glm.read_flash,
    "granitemoe": granite_moe.read,
    "kimi_k2": deepseek.read_v3,
    "kimi_k25": kimi_k25.read,
    "llama": llama.read,
    "mixtral": mixtral.read,
    "qwen2": qwen2.read,
    "qwen3": qwen3.read,
    "qwen3_moe": qwen3_moe.read,
}


def read_model(config: Config) -> ModelSpec:
    family = config.get("model_type", str)
    if family not in FAMILIES:
        architectures = "".join(f" ({name})" for name in config.get("architectures", list[str], []))
        raise BadInputError(
            f"Snug does not support the architecture {family}{architectures} of {config.origin}. "
            f"Use a model of one of these families: {', '.join(FAMILIES)}."
        )
    return FAMILIES[family](config)
