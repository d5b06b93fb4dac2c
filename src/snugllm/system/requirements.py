"""Triton, which Snug needs and leaves for PyTorch to bring."""

from importlib.util import find_spec

from snugllm.spec.errors import SnugError


def require_triton() -> None:
    """PyTorch's builds for CUDA and for ROCm each bring their own Triton. Its builds for the CPU bring none."""
    if find_spec("triton") is None:
        raise SnugError(
            "Snug needs Triton, even on a CPU, and this build of PyTorch came without it. "
            "Run `pip install 'triton>=3.6'`, or for an AMD GPU, install PyTorch's build for ROCm."
        )
