"""A download of weights needs room in the Hub's cache, and shows one progress bar for all its files."""

import os
import shutil
import threading
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import HfFileMetadata, constants
from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

from snugllm.spec.errors import SnugError
from snugllm.spec.sizes import format_size
from snugllm.system.console import progress_bar

_CACHE_VARIABLE = "HF_HUB_CACHE"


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


def require_room(repository: str, files: Collection[HfFileMetadata], blobs: Path) -> int:
    """Refuse files that the disk cannot hold, and return the bytes that are still to come.

    The cache keeps each file in `blobs` under its ETag, so one that another commit has brought takes no more room.
    """
    sizes = {file.etag: file.size or 0 for file in files if not (blobs / str(file.etag)).exists()}
    needed = sum(max(0, size - _arrived(blobs, etag)) for etag, size in sizes.items())
    folder = next(each for each in (blobs, *blobs.parents) if each.exists())
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise SnugError(
            f"The weights of {repository} need {format_size(needed)} on the disk of {folder}, which has "
            f"{format_size(free)} free. Make room, or name a folder on another disk with --download-dir."
        )
    return sum(sizes.values())


def _arrived(blobs: Path, etag: str | None) -> int:
    """Return how much of a file another process has fetched so far, as another rank of this machine may have."""
    sizes = [0]
    for path in blobs.glob(f"{etag}*.incomplete"):
        with suppress(FileNotFoundError):
            sizes.append(path.stat().st_size)
    return max(sizes)


def with_one_bar(download: Callable[[type[SilentBar]], None], total: int) -> None:
    """Run `download`, giving it a class for the client's bars that adds all their bytes to one of Snug's.

    After Ctrl-C the client would wait for its threads to finish their files. So it runs beside this thread, and the
    bars stop it.
    """
    is_over = threading.Event()
    with progress_bar(f"Downloading {format_size(total)}", total) as advance, ThreadPoolExecutor(1) as worker:

        class SharedBar(SilentBar):
            def __init__(self, *arguments: Any, **settings: Any) -> None:
                # The client also counts files, and counts bytes a second time as they cross the network.
                is_transfer = str(settings.get("name")).endswith(".transfer")
                self._counts_bytes = settings.get("unit") == "B" and not is_transfer
                super().__init__(*arguments, **settings)

            def update(self, amount: float | None = 1) -> None:
                if is_over.is_set():
                    raise CancelledError
                if self._counts_bytes:
                    advance(int(amount or 0))

        try:
            worker.submit(download, SharedBar).result()
        finally:
            is_over.set()
