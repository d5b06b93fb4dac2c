"""This package finds what a Triton launch needs on a GPU, present or not. It alone uses Triton's private API."""

from snugllm.fit.compiler import TRITON_VERSION, Footprint, measure
from snugllm.fit.recorder import RecordedLaunch, record

__all__ = ["TRITON_VERSION", "Footprint", "RecordedLaunch", "measure", "record"]
