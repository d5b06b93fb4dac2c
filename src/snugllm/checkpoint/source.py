"""Finding a model's files: in a folder, or on the Hugging Face Hub."""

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
    def __init__(self, name: str, location: str) -> None:
        self.name = name  # as the user gave it
        self.location = location  # as transformers takes it
        self.revision: str | None = None  # the commit, of a model on the Hub

    @abstractmethod
    def file(self, name: str) -> Path | None:
        """One of the model's files on this machine's disk, or None if the model has no such file."""

    @abstractmethod
    def names(self) -> Collection[str]:
        """Return the names of the files that the model is known to have. This downloads none."""

    def is_on_disk(self, name: str) -> bool:
        """Tell whether a file can be read without a download."""
        return self.file(name) is not None

    def refuse_gguf(self) -> None:
        """For a model that lacks the usual files."""
        folder = Path(self.location)
        if any(folder.glob("*.gguf")) if folder.is_dir() else "gguf" in self.name.lower():
            raise BadInputError(f"{self.name} is GGUF, which Snug does not support. Use a checkpoint in safetensors.")

    def config(self, overrides: Mapping[str, Any] | None) -> Config:
        if (path := self.file("config.json")) is None or path.suffix == ".gguf":
            self._refuse_without_config()
        origin = self.name if Path(self.location).is_file() else f"{self.name.rstrip('/')}/config.json"
        return Config.read(path, origin).overridden(overrides or {})

    def generation_config(self) -> Config:
        return self.settings("generation_config.json")

    def settings(self, name: str) -> Config:
        """Read a JSON file that a model may do without."""
        path = self.file(name)
        origin = f"{self.name.rstrip('/')}/{name}"
        return Config.read(path, origin) if path else Config({}, origin)

    def _refuse_without_config(self) -> NoReturn:
        self.refuse_gguf()
        raise BadInputError(f"{self.name} has no config.json. Name a model in the Hugging Face layout.")


class LocalSource(ModelSource):
    """A folder, or a bare config under any file name."""

    def file(self, name: str) -> Path | None:
        path = Path(self.location)
        if path.is_file():
            return path if name == "config.json" else None
        return path / name if (path / name).is_file() else None

    def names(self) -> Collection[str]:
        path = Path(self.location)
        return {"config.json"} if path.is_file() else {each.name for each in path.iterdir()}


class HubSource(ModelSource):
    """A model on the Hub, all of whose files come from one commit."""

    def __init__(self, name: str, revision: str | None) -> None:
        super().__init__(name, name)
        try:
            self._commit = Commit(name, revision)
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
        return self._commit.lacks(name)

    def remote_tensor_names(self, name: str) -> Collection[str] | None:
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
        return LocalSource(name, str(path))
    if _HUB_ID.fullmatch(name):
        return HubSource(name, revision or None)
    raise BadInputError(f"There is no folder {name!r}. Name a model's folder, or a Hugging Face id like owner/model.")
