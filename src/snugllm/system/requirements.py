"""Snug needs Triton, and leaves it for PyTorch to bring. This module checks that it did."""

from importlib.util import find_spec

from snugllm.spec.errors import SnugError


def require_triton() -> None:
    """Refuse to go on without Triton. PyTorch's builds for CUDA and ROCm each bring one, but not those for the CPU."""
    if find_spec("triton") is None:
        raise SnugError(
            "Snug needs Triton, even on a CPU, and this build of PyTorch came without it. "
            "Run `pip install 'triton>=3.6'`, or for an AMD GPU, install PyTorch's build for ROCm."
        )
