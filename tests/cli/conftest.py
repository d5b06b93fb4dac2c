import io
import os
import sys

import pytest

from snugllm.cli.app import main


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `snug`, and gives its exit status, its output and its errors."""

    def run(*args, typed=""):
        monkeypatch.setattr(sys, "argv", ["snug", *map(str, args)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def empty_surroundings(tmp_path, monkeypatch):
    """A script finds an empty folder, and hardly any variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {"HOME": "/home/me", "PATH": os.environ["PATH"]})
