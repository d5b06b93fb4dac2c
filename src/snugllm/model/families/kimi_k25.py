"""Kimi-K2.5's text model is DeepSeek-V3. Its vision tower stays on disk."""

from dataclasses import replace

from snugllm.checkpoint.config import Config
from snugllm.model.families.deepseek import read_v3
from snugllm.model.readers.model import TEXT_MODEL_NAMES
from snugllm.model.spec import ModelSpec

VISION = ("vision_tower.", "mm_projector.", "model.vision_tower.", "model.mm_projector.")


def read(config: Config) -> ModelSpec:
    text = read_v3(config.inner("text_config"))
    return replace(text, family="kimi_k25", renamed=TEXT_MODEL_NAMES, skipped=text.skipped + VISION)


READERS = {"kimi_k25": read}
