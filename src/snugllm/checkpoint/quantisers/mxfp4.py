"""This reads the method that gpt-oss is published in."""

from dataclasses import replace

from snugllm.checkpoint.config import Config
from snugllm.checkpoint.quantisers.fields import ROUTED_EXPERTS, everywhere
from snugllm.spec.formats import GPT_OSS_MXFP4
from snugllm.spec.quantisation import Quantisation, Scheme


def read_mxfp4(config: Config) -> Quantisation:
    """Only routed experts are quantised, whatever the config lists as its exceptions."""
    return replace(everywhere(config, ()), schemes=(Scheme(ROUTED_EXPERTS, (GPT_OSS_MXFP4,)),))
