"""This reads the method that gpt-oss is published in."""

import re
from dataclasses import replace

from snugllm.checkpoint.config import Config
from snugllm.checkpoint.quantisers.fields import everywhere
from snugllm.spec.formats import GPT_OSS_MXFP4
from snugllm.spec.quantisation import Quantisation, Scheme

_ROUTED_EXPERTS = re.compile(r".*\.experts\.")


def read_mxfp4(config: Config) -> Quantisation:
    """Only routed experts are quantised, whatever the config lists as its exceptions."""
    return replace(everywhere(config, ()), schemes=(Scheme(_ROUTED_EXPERTS, (GPT_OSS_MXFP4,)),))
