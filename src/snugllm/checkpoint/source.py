"""Finding a model's files: in a folder, or on the Hugging Face Hub."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from snugllm.checkpoint.config import Config
from snugllm.spec.errors import BadInputError, SnugError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class ModelSource(ABC):
    def __init__(self, name: str, location: str, revision: str | None = None) -> None:
        self.name = name  # as the user gave it
        self.location = location  # as transformers takes it
        self.revision = revision  # of a model on the Hub

    @abstractmethod
    def file(self, name: str) -> Path | None:
        """One of the model's files on this machine's disk, or None if the model has no such file."""

    def refuse_gguf(self) -> None:
        """For a model that lacks the usual files."""
        folder = Path(self.location)
        if any(folder.glob("*.gguf")) if folder.is_dir() else "gguf" in self.name.lower():
            raise BadInputError(f"{self.name} is GGUF, which Snug does not support. Use a checkpoint in safetensors.")

    def config(self, overrides: Mapping[str, Any] | None) -> Config:
        if (path := self.file("config.json")) is None or path.suffix == ".gguf":
            self.refuse_gguf()
            raise BadInputError(f"{self.name} has no config.json. Name a model in the Hugging Face layout.")
        origin = self.name if Path(self.location).is_file() else f"{self.name.rstrip('/')}/config.json"
        return Config.read(path, origin).overridden(overrides or {})

    def generation_config(self) -> Config:
        path, origin = self.file("generation_config.json"), f"{self.name.rstrip('/')}/generation_config.json"
        return Config.read(path, origin) if path else Config({}, origin)


class LocalSource(ModelSource):
    """A folder, or a bare config under any file name."""

    def file(self, name: str) -> Path | None:
        path = Path(self.location)
        if path.is_file():
            return path if name == "config.json" else None
        return path / name if (path / name).is_file() else None


class HubSource(ModelSource):
    def file(self, name: str) -> Path | None:
        try:
            return Path(huggingface_hub.hf_hub_download(self.location, name, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.GatedRepoError as error:
            raise BadInputError(
                f"{self.name} is gated. Accept its terms on the Hugging Face Hub, then run `hf auth login`."
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise BadInputError(
                f"{self.name} is neither a folder nor a model on the Hugging Face Hub. "
                "Check the spelling, or run `hf auth login` if the model is private."
            ) from error
        except Exception as error:  # The network and the disk fail in the types of several libraries.
            # Offline, the cache is all there is: a model that is in it lacks the files that are not.
            if isinstance(error, errors.LocalEntryNotFoundError) and self.has_cached("config.json"):
                return None
            raise SnugError(
                f"Cannot fetch {name} of {self.name} from the Hugging Face Hub: {error}\n"
                "Check the name, the connection and the free disk space, or name a folder that holds the model."
            ) from error

    def has_cached(self, name: str) -> bool:
        return isinstance(huggingface_hub.try_to_load_from_cache(self.location, name), str)

    def remote_tensor_names(self, name: str) -> Collection[str] | None:
        """From the header of a safetensors file, which is all that this fetches."""
        try:
            return huggingface_hub.parse_safetensors_file_metadata(self.location, name).tensors
        except Exception:  # Whatever stopped this will stop the download too, which reports it.
            return None


def find_model(name: str, revision: str | None = None) -> ModelSource:
    path = Path(name).expanduser()
    if name and path.exists():
        return LocalSource(name, str(path))
    if _HUB_ID.fullmatch(name):
        return HubSource(name, name, revision)
    raise BadInputError(f"There is no folder {name!r}. Name a model's folder, or a Hugging Face id like owner/model.")
