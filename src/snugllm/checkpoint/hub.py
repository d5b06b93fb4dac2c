"""This module reads one commit of a model on the Hugging Face Hub, through the Hub's own client and cache."""

import glob
import json
import re
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from http import HTTPStatus
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from snugllm.checkpoint.downloads import Download, SilentBar
from snugllm.spec.errors import BadInputError, SnugError

# These folders of a model's cache list the files of each commit.
_OWN_LISTS = "file_lists"  # which Snug fills
_CLIENTS_LISTS = "trees"  # which `hf download` fills

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")

_FILES_AT_ONCE = 8
_THE_LIST = "the list of the files"
_HASH = re.compile("[0-9a-f]{40}")


class NotCachedError(SnugError):
    """HF_HUB_OFFLINE is set, and the cache lacks a file."""


class NoConfigError(SnugError):
    """The repository has no config.json."""


class Commit:
    """This is the commit that a revision named when it was opened. A branch that moves afterwards changes nothing."""

    def __init__(self, repository: str, snapshot: Path) -> None:
        """The cache keeps a commit's files in snapshots/COMMIT/."""
        self._repository = repository
        self.snapshot = snapshot
        self.hash = snapshot.name

    @classmethod
    def with_config(cls, repository: str, revision: str | None) -> "Commit":
        """Open a commit by fetching its config. While the Hub is out of reach, that is the last commit seen."""
        with _fetching(name="config.json", repository=repository, revision=revision):
            try:
                config = huggingface_hub.hf_hub_download(
                    repository, "config.json", revision=revision, tqdm_class=SilentBar
                )
            except errors.RemoteEntryNotFoundError as error:
                raise NoConfigError from error
        return cls(repository, Path(config).parent)

    @classmethod
    def resolve(cls, repository: str, revision: str | None) -> "Commit":
        """Open a commit of which no file is known. While the Hub is out of reach, that is the last commit seen."""
        cache = Path(constants.HF_HUB_CACHE).expanduser() / f"models--{repository.replace('/', '--')}"
        if revision and _HASH.fullmatch(revision):
            return cls(repository, cache / "snapshots" / revision)
        last_seen = cache / "refs" / (revision or "main")
        try:
            return cls(repository, cache / "snapshots" / _look_up(repository, revision, record=last_seen))
        except BadInputError:
            raise
        except SnugError:
            if not last_seen.is_file():
                raise
            return cls(repository, cache / "snapshots" / last_seen.read_text().strip())

    def require_names(self) -> Collection[str]:
        """Return `names`, or say why there are none."""
        return self.names() or self._fetch_list()

    def names(self) -> Collection[str]:
        """Return the commit's files or, if no list of them can be had, those that are cached."""
        if self._listed is not None:
            return self._listed
        return {str(path.relative_to(self.snapshot)) for path in self.snapshot.rglob("*") if path.is_file()}

    def is_cached(self, name: str) -> bool:
        return (self.snapshot / name).is_file()

    def fetch(self, name: str) -> Path | None:
        """Return a file, downloading it if need be, or None if the commit has none."""
        if name.endswith(WEIGHT_SUFFIXES):
            self.download([name])
        return self._fetch(name, SilentBar)

    def download(self, names: Collection[str]) -> None:
        """Download those of these large files that the cache lacks, several at once, if the disk has room for all."""
        uncached = [name for name in names if not self.is_cached(name)]
        with ThreadPoolExecutor(_FILES_AT_ONCE) as askers:
            described = askers.map(partial(self._ask, _describe), uncached)
            files = {name: file for name, file in zip(uncached, described, strict=True) if file}
        if files:
            download = Download(files.values(), blobs=self.snapshot.parents[1] / "blobs")
            download.require_room(self._repository)
            download.run(partial(self._fetch_all, list(files)))

    def _fetch_all(self, names: list[str], bar: type[SilentBar]) -> None:
        with (
            _fetching(name="the weights", repository=self._repository, revision=self.hash),
            suppress(errors.LocalEntryNotFoundError, errors.HfHubHTTPError),
        ):
            huggingface_hub.snapshot_download(
                self._repository,
                revision=self.hash,
                allow_patterns=[glob.escape(name) for name in names],
                max_workers=_FILES_AT_ONCE,
                tqdm_class=bar,
            )
        # That needs the commit's tree, which a mirror may not give. Each file that it has left is asked for by name.
        for name in names:
            self._fetch(name, bar)

    def _fetch(self, name: str, bar: type[SilentBar]) -> Path | None:
        path = self._ask(partial(huggingface_hub.hf_hub_download, tqdm_class=bar), name)
        return None if path is None else Path(path)

    def tensor_names(self, name: str) -> Collection[str] | None:
        """Fetch only the header of a safetensors file, and return its names, or None if there is no such file."""
        header = self._ask(huggingface_hub.HfApi().parse_safetensors_file_metadata, name)
        return None if header is None else header.tensors

    def size(self, name: str) -> int:
        """Return the size of a file without downloading it."""
        with _fetching(name=name, repository=self._repository, revision=self.hash):
            size = _describe(self._repository, name, revision=self.hash).size
            if size is None:
                raise OSError("the reply does not give its size")
        return size

    def read(self, name: str, offset: int, size: int) -> bytes:
        """Fetch only some bytes of a file."""
        headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + size - 1}"}
        with (
            _fetching(name=name, repository=self._repository, revision=self.hash),
            huggingface_hub.get_session().stream(
                "GET", self._url(name), headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
            ) as response,
        ):
            hf_raise_for_status(response)
            # A mirror may ignore the range and send the whole file, which is then left where the range ends.
            unwanted = 0 if response.status_code == HTTPStatus.PARTIAL_CONTENT else offset
            received = bytearray()
            for chunk in response.iter_bytes():
                received += chunk[unwanted:]
                unwanted = max(0, unwanted - len(chunk))
                if len(received) >= size:
                    return bytes(received[:size])
            raise OSError("the reply ended early")

    def _url(self, name: str) -> str:
        return huggingface_hub.hf_hub_url(self._repository, name, revision=self.hash)

    def _ask(self, request: Callable[..., Any], name: str) -> Any:
        """Make one of the client's requests for a file. None means that there is no such file, and never a failure."""
        if self.lacks(name):
            return None
        with _fetching(name=name, repository=self._repository, revision=self.hash):
            try:
                return request(self._repository, name, revision=self.hash)
            except errors.RemoteEntryNotFoundError:
                if name in self.names():
                    raise
                return None

    def lacks(self, name: str) -> bool:
        """Tell whether the commit is known to have no such file."""
        if self.is_cached(name):
            return False
        if self._listed is not None:
            return name not in self._listed
        # With no list, the client's record of an earlier 404 counts, and so does the user's word that the cache is all.
        record = huggingface_hub.try_to_load_from_cache(self._repository, name, revision=self.hash)
        return record is huggingface_hub._CACHED_NO_EXIST or constants.HF_HUB_OFFLINE

    @cached_property
    def _listed(self) -> frozenset[str] | None:
        """Return the names of all the commit's files, or None if no list of them can be had.

        They never change, so the Hub is asked once, and the list is kept beside them.
        """
        for folder in (_OWN_LISTS, _CLIENTS_LISTS):
            with suppress(OSError, ValueError, KeyError):
                return frozenset(json.loads(self._list_file(folder).read_bytes())["files"])
        try:
            return self._fetch_list() or None
        except SnugError:  # The Hub is out of reach, or is a mirror without lists. Each file must then be asked for.
            return None

    def _fetch_list(self) -> frozenset[str]:
        with _fetching(name=_THE_LIST, repository=self._repository, revision=self.hash):
            api = huggingface_hub.HfApi()
            info = api.model_info(self._repository, revision=self.hash, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        if not info.siblings:
            return frozenset()
        names = sorted(sibling.rfilename for sibling in info.siblings)
        own_list = self._list_file(_OWN_LISTS)
        with suppress(OSError):  # The cache may be read-only.
            own_list.parent.mkdir(parents=True, exist_ok=True)
            own_list.write_text(json.dumps({"files": names}))
        return frozenset(names)

    def _list_file(self, folder: str) -> Path:
        return self.snapshot.parents[1] / folder / f"{self.hash}.json"


def _describe(repository: str, name: str, *, revision: str) -> huggingface_hub.HfFileMetadata:
    return huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(repository, name, revision=revision))


def _look_up(repository: str, revision: str | None, record: Path) -> str:
    """Ask which commit a branch or a tag names. The client records that only when it fetches a file by that name."""
    with _fetching(name=_THE_LIST, repository=repository, revision=revision):
        api = huggingface_hub.HfApi()
        commit = api.model_info(repository, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT).sha
        if not commit or not _HASH.fullmatch(commit):
            raise OSError("the reply names no commit")
    with suppress(OSError):  # The cache may be read-only.
        record.parent.mkdir(parents=True, exist_ok=True)
        if not record.is_file() or record.read_text() != commit:
            record.write_text(commit)
    return commit


@contextmanager
def _fetching(name: str, repository: str, revision: str | None) -> Iterator[None]:
    """Turn the client's failures into messages that give the cause and the fix."""
    try:
        yield
    except SnugError:
        raise
    except errors.GatedRepoError as error:
        raise BadInputError(
            f"{repository} is gated. Accept its terms on the Hugging Face Hub, then run `hf auth login`."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise BadInputError(
            f"{repository} is neither a folder nor a model on the Hugging Face Hub. "
            "Check the spelling, or run `hf auth login` if the model is private."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise _unknown_revision(repository, revision) from error
    except Exception as error:  # The network and the disk fail in the types of several libraries.
        failure = f"Cannot fetch {name} of {repository}"
        if revision:
            failure += f" at revision {revision}"
        if constants.HF_HUB_OFFLINE:
            raise NotCachedError(
                f"{failure}: it is not in the cache, and HF_HUB_OFFLINE is set. "
                "Unset that, or name a folder that holds the model."
            ) from error
        cause = error.__cause__ or error
        is_not_found = isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404
        if is_not_found and revision and name == "config.json":  # Unlike the Hub, a mirror may not say what it lacks.
            raise _unknown_revision(repository, revision) from error
        reason = " ".join(str(cause).split())
        raise SnugError(
            f"{failure} from the Hugging Face Hub: {reason}\nCheck the name, the connection and the free disk space, "
            "or name a folder that holds the model. If the cache holds all of it, set HF_HUB_OFFLINE=1."
        ) from error


def _unknown_revision(repository: str, revision: str | None) -> BadInputError:
    return BadInputError(
        f"{repository} has no commit, branch or tag {revision or 'main'!r} on the Hugging Face Hub. Check --revision."
    )
