"""`SampleSettings` is defined in `settings.py`."""

from snugllm.kernels.sampling.settings import SampleSettings

__all__ = ["SampleSettings"]
