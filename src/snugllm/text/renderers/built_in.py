"""A model's vocabulary shows whether Snug has its chat format built in."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from snugllm.checkpoint.config import Config
from snugllm.checkpoint.source import ModelSource
from snugllm.text.dialects.elements import ElementSyntax
from snugllm.text.dialects.markup import THINK_TAGS
from snugllm.text.dialects.renderer import Renderer
from snugllm.text.dialects.syntaxes import DSML, DSML_V4
from snugllm.text.dialects.xtml import END_OF_MESSAGE, XTML
from snugllm.text.renderers.deepseek_v4 import DeepSeekV4Renderer
from snugllm.text.renderers.deepseek_v32 import DeepSeekV32Renderer
from snugllm.text.renderers.kimi_k3 import KimiK3Renderer
from snugllm.text.tokenizer import Tokenizer


class BuiltInFormat(NamedTuple):
    renderer: Renderer
    sample: str  # of its markup, which shows the syntaxes as a template would


def built_in_format(
    tokenizer: Tokenizer, defaults: Mapping[str, Any], source: ModelSource, config: Config
) -> BuiltInFormat | None:
    if END_OF_MESSAGE in tokenizer.added_tokens and _is_written_in(XTML, tokenizer):
        return BuiltInFormat(KimiK3Renderer(tokenizer, defaults, config), sample=END_OF_MESSAGE)
    is_v4 = config.get("model_type", str, "") == "deepseek_v4"  # Its markup has the same tokens as V3.2's.
    dsml = DSML_V4 if is_v4 else DSML
    if not _is_written_in(dsml, tokenizer):
        return None
    sample = THINK_TAGS.closer + dsml.write([])
    if is_v4:
        return BuiltInFormat(DeepSeekV4Renderer(tokenizer, defaults, source, config), sample)
    return BuiltInFormat(DeepSeekV32Renderer(tokenizer, defaults), sample)


def _is_written_in(syntax: ElementSyntax, tokenizer: Tokenizer) -> bool:
    """Say whether the model has the syntax's tokens, and no template of another kind.

    A template in this syntax is a port, such as converters add to a GGUF file, and need not give the same tokens.
    """
    template = tokenizer.template.own_source
    has_tokens = all(marker in tokenizer.added_tokens for marker in syntax.markers)
    return has_tokens and (not template or bool(re.search(syntax.sign, template)))
