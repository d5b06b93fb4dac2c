"""A GPU that PyTorch cannot use stops the start, and a machine without one runs on its CPU."""

import os
import subprocess
import sys
import warnings

import pytest
import torch

from snugllm import BadInputError
from snugllm.cli.tune.session import tune
from snugllm.engine.startup import probe
from snugllm.spec.options import Options

TOO_OLD = "CUDA initialization: The NVIDIA driver on your system is too old (found version 12020)."
# As much of the driver as CUDA's runtime asks before it gives up.
OLD_DRIVER = """
int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int* version) { *version = 11000; return 0; }
"""


class Driver:
    def __init__(self, status):
        self.cuInit = lambda flags: status


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Sets up a machine on which PyTorch finds no GPU. `status` is what NVIDIA's driver answers, if there is one."""

    def set_up(*, warning=None, error="Found no NVIDIA driver", status=None, files=None, hip=None, visible=None):
        def is_available():
            if warning:
                warnings.warn(warning, stacklevel=1)
            return False

        def init():
            raise RuntimeError(error)

        def load(name):
            if status is None:
                raise OSError(f"{name}: cannot open shared object file")
            return Driver(status)

        monkeypatch.setattr(torch.cuda, "is_available", is_available)
        monkeypatch.setattr(torch.cuda, "init", init)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr("ctypes.CDLL", load)
        monkeypatch.setattr("snugllm.engine.startup.presence._ROOT", tmp_path)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0" if visible is None else visible)
        for name, text in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return set_up


def amd(target):
    return {"dev/kfd": "", "sys/class/kfd/kfd/topology/nodes/1/properties": f"gfx_target_version {target}\n"}


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"warning": TOO_OLD, "status": 0}, r"too old \(found version 12020\)"),
        ({"error": TOO_OLD, "status": 0}, "too old"),
        ({"error": "Error 803: unsupported display driver", "status": 803}, "Error 803"),
        ({"error": "Torch not compiled with CUDA enabled", "status": 0}, "not compiled with CUDA"),
        ({"files": {"dev/nvidia0": ""}}, "Found no NVIDIA driver"),
        ({"error": "No HIP GPUs are available", "hip": "7.2", "files": amd(110000)}, "No HIP GPUs"),
        ({"files": amd(90402)}, "Found no NVIDIA driver"),
    ],
    ids=["old-driver", "asked-before", "mismatch", "cpu-build", "no-library", "rocm", "instinct-with-cuda-build"],
)
@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_a_gpu_that_torch_cannot_use_is_named_with_the_cause(machine, state, cause, device):
    machine(**state)
    with pytest.raises(BadInputError, match=f"has a GPU.*{cause}.*--device cpu"):
        probe.probe(Options(device=device))
    assert probe.probe(Options(device="cpu")).gpu is None


@pytest.mark.parametrize(
    "state",
    [
        {},
        {"warning": TOO_OLD, "status": 100},
        {"warning": "Error 34: CUDA driver is a stub library", "status": 34},
        {"warning": TOO_OLD, "status": 0, "visible": ""},
        {"warning": TOO_OLD, "status": 0, "visible": "-1"},
        {"files": amd(90012)},
    ],
    ids=["bare", "driver-alone", "stub", "hidden", "hidden-by-minus-one", "laptop-graphics"],
)
def test_a_machine_without_a_gpu_runs_on_the_cpu(machine, state):
    machine(**state)
    assert probe.probe(Options()).gpu is None
    with pytest.raises(BadInputError, match="finds no GPU"):
        probe.probe(Options(device="cuda"))


def test_tuning_names_the_cause_of_a_gpu_that_cannot_be_used(machine, small_moe):
    machine(error="The NVIDIA driver on your system is too old")
    with pytest.raises(BadInputError, match="too old"):
        tune(str(small_moe), Options())


@pytest.mark.skipif(torch.version.cuda is None, reason="needs PyTorch's build for CUDA")
def test_the_command_stops_where_cudas_own_runtime_meets_an_old_driver(tmp_path, small_moe):
    compiler = ["cc", "-shared", "-fPIC", "-x", "c", "-o", tmp_path / "libcuda.so.1", "-"]
    subprocess.run(compiler, input=OLD_DRIVER, text=True, check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "0"}
    command = [sys.executable, "-m", "snugllm", "plan", small_moe, "--skip-tokenizer-init"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    said = " ".join(done.stderr.split())
    assert done.returncode == 2
    assert "driver" in said
    assert "--device cpu" in said
