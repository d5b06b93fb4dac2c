"""A side is a commit or the working tree. It runs from a copy of its source, with its own native library."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from tools.comparison.case import Case

ROOT = Path(__file__).parents[2]
_SOURCE_FOLDERS = ("src", "csrc")


def record_side(commit: str | None, cases: Sequence[Case], cache: Path) -> dict[str, Any]:
    """Return the recordings of a commit, or of the working tree, by title. Only those not yet cached are made."""
    # A branch may move meanwhile, so its name is read once.
    tree = _git("rev-parse", f"{commit}^{{tree}}").decode().strip() if commit else _snapshot_working_tree()
    # Commits with the same source share their recordings.
    source_ids = _git("rev-parse", *[f"{tree}:{folder}" for folder in _SOURCE_FOLDERS]).decode().split()
    recordings = cache / "recordings" / "-".join(each[:10] for each in source_ids)

    missing = [case for case in cases if not case.file_in(recordings).exists()]
    if missing:
        print(f"Recording {len(missing)} cases of {commit or 'the working tree'}.", file=sys.stderr)
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder)
            subprocess.run(["tar", "-x", "-C", copy], input=_git("archive", tree, *_SOURCE_FOLDERS), check=True)
            library = _native_library(copy, libraries=cache / "libraries")
            _run_recorder(missing, copy=copy, library=library, recordings=recordings)
    return {case.title: json.loads(case.file_in(recordings).read_text()) for case in cases}


def _git(*arguments: str, index: Path | None = None) -> bytes:
    environment = dict(os.environ)
    if index is not None:
        environment["GIT_INDEX_FILE"] = str(index)
    return subprocess.check_output(["git", *arguments], cwd=ROOT, env=environment)


def _snapshot_working_tree() -> str:
    """Return the id of a git tree with the source as it is, so that editing can go on while it is recorded."""
    with tempfile.TemporaryDirectory() as folder:
        index = Path(folder, "index")
        _git("add", *_SOURCE_FOLDERS, index=index)
        return _git("write-tree", index=index).decode().strip()


def _native_library(copy: Path, *, libraries: Path) -> Path:
    """Build the copy's C++, unless `libraries` has a build of the same files."""
    digest = hashlib.sha1()
    for file in sorted((copy / "csrc").rglob("*"), key=str):
        if file.is_file():
            digest.update(file.read_bytes())
    library = libraries / f"{digest.hexdigest()[:12]}.so"
    if not library.exists():
        print("Building its native library.", file=sys.stderr)
        subprocess.check_output(["cmake", "-S", "csrc", "-B", "build"], cwd=copy)
        subprocess.check_output(["cmake", "--build", "build", "--parallel", str(os.cpu_count())], cwd=copy)
        libraries.mkdir(parents=True, exist_ok=True)
        shutil.copy(next(copy.rglob("libsnug.so")), library)
    return library


def _run_recorder(cases: Sequence[Case], *, copy: Path, library: Path, recordings: Path) -> None:
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(copy / "src"), *sys.path]),
        "SNUG_LIBRARY": str(library),
        "SNUG_CACHE_DIR": str(copy / "untuned"),
        "OMP_NUM_THREADS": "1",
        "TRANSFORMERS_VERBOSITY": "error",
    }
    # -S leaves out the hook of an editable install, which would import the working tree whatever the path says.
    command = [sys.executable, "-S", "-m", "tools.comparison.recorder", str(copy), str(recordings)]
    subprocess.run(command, input=msgspec.json.encode(cases), cwd=ROOT, env=environment, check=True)
