"""Kimi-K2.5's text model is DeepSeek-V3. Its vision tower stays on disk."""

from snugllm.checkpoint.config import Config
from snugllm.model.families.deepseek import read_v3
from snugllm.model.readers.model import with_text_names, with_vision
from snugllm.model.spec import ModelSpec

VISION = ("vision_tower.", "mm_projector.", "model.vision_tower.", "model.mm_projector.")


def read_text(config: Config) -> ModelSpec:
    return with_text_names(read_v3(config), VISION)


READERS = {"kimi_k25": with_vision(read_text)}
