"""A download of weights needs room in the Hub's cache, and shows one progress bar for all its files."""

import os
import shutil
import threading
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import HfFileMetadata, constants
from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

from snugllm.spec.errors import SnugError
from snugllm.spec.sizes import format_size
from snugllm.system.console import progress_bar

_CACHE_VARIABLE = "HF_HUB_CACHE"
_SECONDS_BETWEEN_LOOKS = 0.25


class SilentBar(tqdm):
    """The Hub's client takes a class for its progress bars. This one draws nothing."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings | {"disable": True})  # type: ignore[no-untyped-call]


@contextmanager
def downloading_to(folder: str | None) -> Iterator[None]:
    """Within the block, any `folder` is the Hub's cache: for Snug, for transformers and for child processes."""
    with ExitStack() as restore:
        if folder:
            restore.callback(_set_cache, constants.HF_HUB_CACHE, variable=os.environ.get(_CACHE_VARIABLE))
            cache = str(Path(folder).expanduser().absolute())
            _set_cache(cache, variable=cache)
        yield


def _set_cache(folder: str, *, variable: str | None) -> None:
    constants.HF_HUB_CACHE = folder
    if variable is None:
        os.environ.pop(_CACHE_VARIABLE, None)
    else:
        os.environ[_CACHE_VARIABLE] = variable


class Download:
    """A download is followed on the disk, since other ranks of this machine may fetch some of its files."""

    def __init__(self, files: Collection[HfFileMetadata], blobs: Path) -> None:
        """The cache keeps each file in `blobs` under its ETag, so one that another commit has brought is there."""
        self._blobs = blobs
        self._sizes = {str(file.etag): file.size or 0 for file in files if not (blobs / str(file.etag)).exists()}
        self._total = sum(self._sizes.values())

    def require_room(self, repository: str) -> None:
        needed = self._total - self._arrived()
        folder = next(each for each in (self._blobs, *self._blobs.parents) if each.exists())
        free = shutil.disk_usage(folder).free
        if needed > free:
            raise SnugError(
                f"The weights of {repository} need {format_size(needed)} on the disk of {folder}, which has "
                f"{format_size(free)} free. Make room, or name a folder on another disk with --download-dir."
            )

    def run(self, fetch: Callable[[type[SilentBar]], None]) -> None:
        """Call `fetch` with a class for the client's bars, and show one bar of Snug's meanwhile.

        After Ctrl-C the client would wait for its threads to finish their files, so its bars stop them.
        """
        is_over = threading.Event()

        class StoppingBar(SilentBar):
            def update(self, _: float | None = 1) -> None:
                if is_over.is_set():
                    raise CancelledError

        title = f"Downloading {format_size(self._total)}"
        with progress_bar(title, self._total) as advance, ThreadPoolExecutor(1) as worker:
            try:
                fetching = worker.submit(fetch, StoppingBar)
                shown = 0
                while not wait([fetching], timeout=_SECONDS_BETWEEN_LOOKS).done:
                    arrived = self._arrived()
                    advance(arrived - shown)
                    shown = arrived
                fetching.result()
                advance(self._total - shown)
            finally:
                is_over.set()

    def _arrived(self) -> int:
        """Count the bytes on disk. An unfinished file has a suffix after its ETag."""
        longest = dict.fromkeys(self._sizes, 0)
        for path in self._blobs.glob("*"):
            etag = path.name.partition(".")[0]
            if etag in longest:
                with suppress(FileNotFoundError):  # It has just been finished.
                    longest[etag] = max(longest[etag], path.stat().st_size)
        return sum(longest.values())
