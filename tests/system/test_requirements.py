"""Triton comes with PyTorch, whose build for ROCm has its own under another name."""

import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

WITHOUT_TRITON = "import sys; sys.modules['triton'] = None; from snugllm.cli.app import main; main()"


def test_installing_snug_asks_for_no_triton_of_its_own():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert "triton" not in {Requirement(line).name for line in project["dependencies"]}
    assert [Requirement(line).name for line in project["optional-dependencies"]["cpu"]] == ["triton"]


def test_a_missing_triton_is_named_with_the_command_that_installs_it(small_moe):
    done = subprocess.run([sys.executable, "-c", WITHOUT_TRITON, "plan", small_moe], capture_output=True, text=True)
    assert done.returncode == 1
    assert "pip install 'triton>=3.6'" in " ".join(done.stderr.split())
