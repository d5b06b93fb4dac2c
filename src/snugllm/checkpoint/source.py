"""A source finds a model's files, in a folder or on the Hugging Face Hub."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NoReturn

from snugllm.checkpoint.config import Config
from snugllm.checkpoint.hub import Commit, NoConfigError
from snugllm.spec.errors import BadInputError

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

    def is_on_disk(self, name: str) -> bool:
        """Tell whether a file can be read without a download."""
        return self.file(name) is not None

    def refuse_gguf(self) -> None:
        """Refuse the model if it looks like GGUF. Call this for a model that lacks the usual files."""
        folder = Path(self.location)
        is_gguf = any(folder.glob("*.gguf")) if folder.is_dir() else "gguf" in self.name.lower()
        if is_gguf:
            raise BadInputError(f"{self.name} is GGUF, which Snug does not support. Use a checkpoint in safetensors.")

    def config(self, overrides: Mapping[str, Any] | None) -> Config:
        """Read config.json, with the user's overrides."""
        path = self.file("config.json")
        if path is None or path.suffix == ".gguf":
            self._refuse_without_config()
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

    def _refuse_without_config(self) -> NoReturn:
        self.refuse_gguf()
        raise BadInputError(f"{self.name} has no config.json. Name a model in the Hugging Face layout.")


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

    def __init__(self, name: str, revision: str | None) -> None:
        super().__init__(name=name, location=name)
        try:
            self._commit = Commit(repository=name, revision=revision)
        except NoConfigError:
            self._refuse_without_config()
        self.revision = self._commit.hash

    def file(self, name: str) -> Path | None:
        return self._commit.fetch(name)

    def names(self) -> Collection[str]:
        return self._commit.names()

    def is_on_disk(self, name: str) -> bool:
        return self._commit.is_cached(name)

    def lacks(self, name: str) -> bool:
        """Tell whether the model is known to have no such file."""
        return self._commit.lacks(name)

    def remote_tensor_names(self, name: str) -> Collection[str] | None:
        """Return the names in a safetensors file without downloading it, or None if there is no such file."""
        return self._commit.tensor_names(name)


def find_model(name: str, revision: str | None = None) -> ModelSource:
    """Open a folder, a bare config, or the commit that `revision` names of a model on the Hub."""
    path = Path(name).expanduser()
    if name and path.exists():
        if revision:
            raise BadInputError(
                f"--revision chooses a commit on the Hugging Face Hub, and {name} is on this machine's disk. "
                "Leave out --revision, or give the model's Hugging Face id."
            )
        return LocalSource(name=name, location=str(path))
    if _HUB_ID.fullmatch(name):
        return HubSource(name=name, revision=revision or None)
    raise BadInputError(f"There is no folder {name!r}. Name a model's folder, or a Hugging Face id like owner/model.")
