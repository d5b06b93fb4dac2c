"""What a Triton launch needs on a given GPU, present or not. The only user of Triton's private API."""

from snugllm.fit.compiler import TRITON_VERSION, Footprint, measure
from snugllm.fit.recorder import RecordedLaunch, record

__all__ = ["TRITON_VERSION", "Footprint", "RecordedLaunch", "measure", "record"]
