"""GGUF files lie in a folder or in a repository on the Hub. Either gives any of their bytes without a download."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path

from snugllm.checkpoint.hub import Commit
from snugllm.spec.errors import as_bad_input


class Files(ABC):
    """These are files that are in one folder, or will be once they are fetched."""

    def __init__(self, folder: Path, place: str, revision: str | None) -> None:
        self.folder = folder
        self.place = place  # what messages call it
        self.revision = revision

    @abstractmethod
    def names(self) -> Collection[str]:
        """Return the names of the files."""

    @abstractmethod
    def fetch(self, name: str) -> Path | None:
        """Return a file's path, downloading it if need be, or None if there is no such file."""

    def is_on_disk(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def origin(self, name: str) -> str:
        """Return what messages call a file. One on disk goes by its path, since that is what a user would replace."""
        return str(self.folder / name) if self.is_on_disk(name) else f"{self.place}/{name}"

    def size(self, name: str) -> int:
        with as_bad_input(f"Cannot read {self.origin(name)}", OSError):
            return (self.folder / name).stat().st_size

    def read(self, name: str, offset: int, size: int) -> bytes:
        with as_bad_input(f"Cannot read {self.origin(name)}", OSError), (self.folder / name).open("rb") as file:
            file.seek(offset)
            return file.read(size)


class Folder(Files):
    def __init__(self, folder: Path, *, is_nested: bool = False) -> None:
        """A nested folder is a copy of a repository, which may keep each quantisation in a folder of its own."""
        super().__init__(folder, place=str(folder), revision=None)
        self._is_nested = is_nested

    def names(self) -> Collection[str]:
        with as_bad_input(f"Cannot list {self.folder}", OSError):
            paths = [*self.folder.iterdir(), *(self.folder.glob("*/*.gguf") if self._is_nested else ())]
            return {path.relative_to(self.folder).as_posix() for path in paths if path.is_file()}

    def fetch(self, name: str) -> Path | None:
        return self.folder / name if self.is_on_disk(name) else None


class Repository(Files):
    """What the cache lacks is read from the Hub, by ranges."""

    def __init__(self, repository: str, commit: Commit) -> None:
        super().__init__(commit.snapshot, place=repository, revision=commit.hash)
        self._commit = commit

    def names(self) -> Collection[str]:
        return self._commit.require_names()

    def fetch(self, name: str) -> Path | None:
        return self._commit.fetch(name)

    def size(self, name: str) -> int:
        return super().size(name) if self.is_on_disk(name) else self._commit.size(name)

    def read(self, name: str, offset: int, size: int) -> bytes:
        return super().read(name, offset, size) if self.is_on_disk(name) else self._commit.read(name, offset, size)
