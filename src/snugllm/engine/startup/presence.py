"""This module tells a machine that has no GPU from one whose GPU PyTorch cannot use. PyTorch finds none on both."""

import ctypes
import os
import re
import warnings
from pathlib import Path

import torch

from snugllm.spec.errors import BadInputError
from snugllm.system.quotas import installed_gpus, read_system_file

_ROOT = Path("/")
_VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_NO_NVIDIA_GPU = (34, 100)  # cuInit's CUDA_ERROR_STUB_LIBRARY and CUDA_ERROR_NO_DEVICE
_INSTINCT = re.compile(r"^gfx_target_version 90(010|[45]0[0-9])$", re.MULTILINE)  # gfx90a, gfx94x and gfx95x


def uses_gpu(device: str) -> bool:
    """Tell whether the model runs on a GPU under this `--device`. A GPU that is there and unusable is an error."""
    if device == "cpu":
        return False
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return True
    # PyTorch warns only the first time that it is asked, and starting CUDA fails every time.
    cause = str(caught[0].message) if caught else _why_cuda_does_not_start()
    cause = cause.partition("(Triggered internally")[0].strip().removesuffix(".")
    if _gpu_is_there(cause):
        raise BadInputError(
            f"This machine has a GPU that PyTorch {torch.__version__} cannot use: {cause}. "
            "Install a driver and a build of PyTorch that suit the GPU and each other, or use --device cpu."
        )
    if device == "cuda":
        raise BadInputError(f"--device cuda was given, and PyTorch finds no GPU: {cause}. Use --device cpu.")
    return False


def _why_cuda_does_not_start() -> str:
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:  # A build for the CPU raises the second.
        return str(error)
    return "it counts no devices"


def _gpu_is_there(cause: str) -> bool:
    """Tell whether the machine has a GPU that the user has not hidden."""
    for name in _VISIBILITY:
        visible = os.environ.get(name)
        if visible is not None and visible.strip() in ("", "-1"):
            return False
    return _has_nvidia_gpu(cause) or _has_amd_gpu()


def _has_nvidia_gpu(cause: str) -> bool:
    """Ask the driver if there is one. That it is installed says nothing, since clusters install it everywhere."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "too old" in cause or installed_gpus(_ROOT) > 0
    return driver.cuInit(0) not in _NO_NVIDIA_GPU


def _has_amd_gpu() -> bool:
    """A laptop's graphics have the same device file, so it takes ROCm's PyTorch or an Instinct card to count."""
    if not (_ROOT / "dev/kfd").exists():
        return False
    if torch.version.hip:
        return True
    nodes = _ROOT.glob("sys/class/kfd/kfd/topology/nodes/*/properties")
    return any(_INSTINCT.search(read_system_file(node)) for node in nodes)
