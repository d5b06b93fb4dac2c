"""A source finds a model's files, in a folder or on the Hugging Face Hub."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from snugllm.checkpoint.config import Config
from snugllm.checkpoint.gguf.files import Files, Folder, Repository
from snugllm.checkpoint.gguf.header import is_gguf
from snugllm.checkpoint.gguf.model import GgufModel
from snugllm.checkpoint.gguf.naming import (
    SeveralModelsError,
    choose_in_folder,
    choose_in_repository,
    is_model_file,
    parts_of,
)
from snugllm.checkpoint.hub import Commit, NoConfigError
from snugllm.spec.errors import BadInputError, SnugError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class ModelSource(ABC):
    """A source gives a model's files by their names, wherever they are."""

    def __init__(self, name: str, location: str) -> None:
        self.name = name  # as the user gave it
        self.location = location  # as transformers takes it
        self.revision: str | None = None  # the commit, of a model on the Hub

    @abstractmethod
    def file(self, name: str) -> Path | None:
        """Return the path of one of the model's files on this machine's disk, or None if the model has no such file."""

    @abstractmethod
    def names(self) -> Collection[str]:
        """Return the names of the files that the model is known to have. This downloads none."""

    def download(self, names: Collection[str]) -> None:  # noqa: B027  A model on disk has nothing to download.
        """Download these files of weights together, unless they are on disk."""

    def is_on_disk(self, name: str) -> bool:
        """Tell whether a file can be read without a download."""
        return self.file(name) is not None

    def config(self, overrides: Mapping[str, Any] | None) -> Config:
        """Read config.json, with the user's overrides."""
        path = self.file("config.json")
        if path is None:
            raise _no_model(self.name)
        is_bare_config = Path(self.location).is_file()
        origin = self.name if is_bare_config else self._origin("config.json")
        return Config.read(path, origin).overridden(overrides or {})

    def generation_config(self) -> Config:
        return self.settings("generation_config.json")

    def settings(self, name: str) -> Config:
        """Read a JSON file that a model may do without."""
        path = self.file(name)
        if path is None:
            return Config({}, self._origin(name))
        return Config.read(path, self._origin(name))

    def _origin(self, name: str) -> str:
        """Return what messages call one of the model's files."""
        return f"{self.name.rstrip('/')}/{name}"


class LocalSource(ModelSource):
    """A local source is a folder, or a bare config under any file name."""

    def file(self, name: str) -> Path | None:
        path = Path(self.location)
        if path.is_file():
            return path if name == "config.json" else None
        file = path / name
        return file if file.is_file() else None

    def names(self) -> Collection[str]:
        path = Path(self.location)
        if path.is_file():
            return {"config.json"}
        return {file.name for file in path.iterdir()}


class HubSource(ModelSource):
    """This is a model on the Hub, all of whose files come from one commit."""

    def __init__(self, name: str, commit: Commit) -> None:
        super().__init__(name=name, location=name)
        self._commit = commit
        self.revision = commit.hash

    def file(self, name: str) -> Path | None:
        return self._commit.fetch(name)

    def names(self) -> Collection[str]:
        return self._commit.names()

    def download(self, names: Collection[str]) -> None:
        self._commit.download(names)

    def is_on_disk(self, name: str) -> bool:
        return self._commit.is_cached(name)

    def lacks(self, name: str) -> bool:
        """Tell whether the model is known to have no such file."""
        return self._commit.lacks(name)

    def remote_tensor_names(self, name: str) -> Collection[str] | None:
        """Return the names in a safetensors file without downloading it, or None if there is no such file."""
        return self._commit.tensor_names(name)


class GgufSource(ModelSource):
    """This is a model in GGUF, on disk or on the Hub. Its header stands for all the files that others have."""

    def __init__(self, name: str, files: Files, parts: Sequence[str], commit: Commit | None = None) -> None:
        super().__init__(name=name, location=name)
        self.revision = files.revision
        self._files = files
        self._parts = parts
        self._commit = commit

    @cached_property
    def contents(self) -> GgufModel:
        """This reads the headers, and no weights. They may be those of a drafter alone."""
        return GgufModel(self.name, self._files, self._parts)

    @property
    def model(self) -> GgufModel:
        self.contents.require_own_layers()
        return self.contents

    def file(self, name: str) -> Path | None:
        return self._files.fetch(name) if name in self._parts else None

    def names(self) -> Collection[str]:
        return self._parts

    def download(self, names: Collection[str]) -> None:
        if self._commit:
            self._commit.download(names)

    def config(self, overrides: Mapping[str, Any] | None) -> Config:
        return self.model.config.overridden(overrides or {})

    def generation_config(self) -> Config:
        return self.model.generation_config()


def find_model(name: str, revision: str | None = None) -> ModelSource:
    """Open a folder, a bare config, a GGUF file, or the commit that `revision` names of a model on the Hub."""
    path = Path(name).expanduser()
    if name and os.path.exists(path):  # noqa: PTH110  Path.exists raises for a name that is too long.
        if revision:
            raise BadInputError(
                f"--revision chooses a commit on the Hugging Face Hub, and {name} is on this machine's disk. "
                "Leave out --revision, or give the model's Hugging Face id."
            )
        return _find_on_disk(name, path)
    if "://" in name:  # It is not quoted, since it may hold a password or a token.
        raise BadInputError(
            "A model cannot be a URL. Name a folder, a GGUF file, or a Hugging Face id like owner/model."
        )
    repository, has_quant, _ = name.partition(":")
    if repository.lower().endswith(".gguf") and (Path(repository).parent.is_dir() or repository.count("/") != 1):
        raise BadInputError(f"There is no file {name!r}. Name a GGUF file on this machine's disk, or OWNER/REPO:QUANT.")
    if not _HUB_ID.fullmatch(repository):
        raise BadInputError(
            f"There is no folder {name!r}. Name a model's folder, a GGUF file, or a Hugging Face id like owner/model."
        )
    if has_quant:
        return _gguf_on_hub(name, Commit.resolve(repository, revision or None))
    return _find_on_hub(name, revision or None)


def quantisations_of(name: str, revision: str | None) -> Sequence[str]:
    """Return a name for each model in a folder or a repository of GGUF files. Any other model has only its own."""
    try:
        find_model(name, revision)
    except SeveralModelsError as several:
        return several.names
    return [name]


def _find_on_disk(name: str, path: Path) -> ModelSource:
    if is_gguf(path):
        files = Folder(path.parent)
        return GgufSource(name, files, parts_of(path.name, files))
    if path.is_dir():
        files = Folder(path, is_nested=True)
        if _holds_only_gguf(files.names()):
            return GgufSource(name, files, parts_of(choose_in_folder(name, files.names()), files))
    return LocalSource(name=name, location=str(path))


def _find_on_hub(name: str, revision: str | None) -> ModelSource:
    """Some repositories of GGUF files have a config.json as well, and most have none."""
    try:
        commit = Commit.with_config(name, revision)
    except NoConfigError:
        commit = Commit.resolve(name, revision)
        if not _holds_only_gguf(commit.names()):
            raise _no_model(name) from None
    except BadInputError:
        raise
    except SnugError:  # The Hub is out of reach, and the cache has no config.
        known = _known_gguf(name, revision)
        if known is None:
            raise
        commit = known
    return _gguf_on_hub(name, commit) if _holds_only_gguf(commit.names()) else HubSource(name, commit)


def _known_gguf(name: str, revision: str | None) -> Commit | None:
    """Return the commit, if it is known to be one of GGUF files."""
    try:
        commit = Commit.resolve(name, revision)
    except SnugError:
        return None
    return commit if _holds_only_gguf(commit.names()) else None


def _gguf_on_hub(name: str, commit: Commit) -> GgufSource:
    repository, _, quant = name.partition(":")
    files = Repository(repository, commit)
    return GgufSource(name, files, parts_of(choose_in_repository(repository, quant, files.names()), files), commit)


def _holds_only_gguf(names: Collection[str]) -> bool:
    """Tell whether the weights among these files are GGUF. Safetensors win, where there are both."""
    has_safetensors = any(name.endswith((".safetensors", ".safetensors.index.json")) for name in names)
    return any(map(is_model_file, names)) and not has_safetensors


def _no_model(name: str) -> BadInputError:
    return BadInputError(
        f"{name} has no config.json, and no model in GGUF. Name a model in the Hugging Face layout, or a GGUF file."
    )
