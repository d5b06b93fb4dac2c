"""What a checkpoint's safetensors files hold, from their headers alone."""

import json
import mmap
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from snugllm.checkpoint.config import Config
from snugllm.checkpoint.hub import NotCachedError
from snugllm.checkpoint.source import HubSource, ModelSource
from snugllm.spec.errors import BadInputError, as_bad_input
from snugllm.spec.sizes import MIB

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_COMPARED = 4 * MIB


@dataclass(frozen=True)
class StoredTensor:
    shard: Path
    dtype: str  # safetensors' name for it, as in BF16
    shape: tuple[int, ...]
    offset: int  # in the shard, in bytes
    size: int

    def rows(self, rows: range) -> "StoredTensor":
        """Along the first dimension. safetensors' own slices read the whole tensor."""
        size = self.size // self.shape[0]
        return replace(
            self, shape=(len(rows), *self.shape[1:]), offset=self.offset + rows.start * size, size=len(rows) * size
        )

    def entry(self, index: int) -> "StoredTensor":
        return replace(self.rows(range(index, index + 1)), shape=self.shape[1:])

    def read(self) -> np.ndarray:
        """Its bytes. A mapped file would count against the process as a second copy, so they have their own memory."""
        with as_bad_input(f"Cannot read {self.shard}", OSError):
            raw = np.fromfile(self.shard, np.uint8, self.size, offset=self.offset)
            if len(raw) != self.size:
                raise OSError("it has been cut short since it was checked")
        return raw

    def equals(self, other: "StoredTensor") -> bool:
        """Compare two tensors byte for byte, a piece at a time, and only as far as their first difference."""
        if (self.dtype, self.shape) != (other.dtype, other.shape):
            return False
        starts = range(0, self.size, _COMPARED)
        return all(np.array_equal(self._piece(start), other._piece(start)) for start in starts)

    def _piece(self, start: int) -> np.ndarray:
        return replace(self, offset=self.offset + start, size=min(_COMPARED, self.size - start)).read()

    def read_columns(self, columns: range) -> np.ndarray:
        """A matrix's bytes there, by row. They are too many runs for a call each, so the file is mapped briefly."""
        height, width = self.shape
        if len(columns) == width:
            return self.read().reshape(height, -1)
        item, lead = self.size // (height * width), self.offset % mmap.ALLOCATIONGRANULARITY
        with (
            as_bad_input(f"Cannot read {self.shard}", OSError, ValueError),
            self.shard.open("rb") as file,
            mmap.mmap(file.fileno(), lead + self.size, access=mmap.ACCESS_READ, offset=self.offset - lead) as mapped,
        ):
            mapped.madvise(mmap.MADV_SEQUENTIAL)
            shape, first = (height, len(columns) * item), lead + columns.start * item
            return np.ndarray(shape, np.uint8, mapped, first, strides=(width * item, 1)).copy()


def list_tensors(source: ModelSource) -> dict[str, StoredTensor]:
    """This downloads the shards of a model on the Hub."""
    return {name: tensor for shard in _shards(source) for name, tensor in _read_header(shard).items()}


def tensor_names(source: ModelSource) -> Collection[str] | None:
    """Return the names, with no download of weights, or None if there are none or the offline cache lacks them."""
    try:
        if source.is_on_disk(_SINGLE):
            return list_tensors(source)
        if _SINGLE not in source.names() and (index := source.file(_INDEX)):
            return _read_index(index)
        return source.remote_tensor_names(_SINGLE) if isinstance(source, HubSource) else None
    except NotCachedError:
        return None


def has_weights(source: ModelSource) -> bool:
    """Tell whether the model is known to have weights, in any format, or only files that describe them."""
    return any(name.endswith(_WEIGHTS) for name in source.names())


def needs_download(source: ModelSource) -> bool:
    """Tell whether some of the weights are only on the Hub. Shards that the commit is known to lack are refused."""
    if not isinstance(source, HubSource) or source.is_on_disk(_SINGLE):
        return False
    if not source.lacks(_SINGLE) and (_SINGLE in source.names() or source.file(_INDEX) is None):
        return True
    shards = _indexed_shards(source)
    _require_shards(source, shards, missing=list(filter(source.lacks, shards)))
    return not all(map(source.is_on_disk, shards))


def _read_header(shard: Path) -> dict[str, StoredTensor]:
    try:
        # safetensors checks the header against the file, and keeps the offsets to itself.
        with safe_open(shard, "numpy", backend="pread"), shard.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data = file.tell()
    except (SafetensorError, OSError) as error:
        raise BadInputError(
            f"The shard {shard} is truncated or damaged ({error}). Download or copy it again."
        ) from error
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        tensors[name] = StoredTensor(shard, entry["dtype"], tuple(entry["shape"]), data + start, end - start)
    return tensors


def _read_index(index: Path) -> dict[str, str]:
    return Config.read(index, str(index), largest=256 * MIB).get("weight_map", dict[str, str])


def _shards(source: ModelSource) -> list[Path]:
    # Saving a model whole over a sharded one can leave the old index behind, so the single file wins.
    if single := source.file(_SINGLE):
        return [single]
    names = _indexed_shards(source)
    paths = list(map(source.file, names))
    _require_shards(source, names, missing=[name for name, path in zip(names, paths, strict=True) if path is None])
    return [path for path in paths if path]


def _indexed_shards(source: ModelSource) -> list[str]:
    if (index := source.file(_INDEX)) is None:
        source.refuse_gguf()
        raise BadInputError(
            f"{source.name} has no {_SINGLE} and no {_INDEX}. Snug reads only safetensors: download or "
            "convert the weights, or use --load-format dummy for random ones."
        )
    return sorted(set(_read_index(index).values()))


def _require_shards(source: ModelSource, shards: list[str], missing: list[str]) -> None:
    if missing:
        raise BadInputError(
            f"{source.name} is missing {len(missing)} of the {len(shards)} shards that its index lists, "
            f"first {missing[0]}. Finish the download or the copy."
        )
