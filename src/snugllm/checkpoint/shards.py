"""This module lists the tensors in a checkpoint's files, from their headers."""

import json
import sys
from collections.abc import Collection
from pathlib import Path
from weakref import WeakKeyDictionary

from safetensors import SafetensorError, safe_open

from snugllm.checkpoint.config import Config
from snugllm.checkpoint.hub import WEIGHT_SUFFIXES, NotCachedError
from snugllm.checkpoint.source import GgufSource, HubSource, ModelSource
from snugllm.checkpoint.stored import StoredTensor
from snugllm.spec.errors import BadInputError
from snugllm.spec.sizes import MIB

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_listed: WeakKeyDictionary[ModelSource, dict[str, StoredTensor]] = WeakKeyDictionary()


def list_tensors(source: ModelSource) -> dict[str, StoredTensor]:
    """Return the tensors by name. This downloads the shards of a model on the Hub.

    A source's headers are read only once, however often their names or their tensors are asked for.
    """
    if isinstance(source, GgufSource):
        tensors = dict(source.model.tensors)  # A bad header is refused before any download.
        source.download(source.names())
        return tensors
    if source not in _listed:
        tensors = {}
        for shard in _shards(source):
            tensors.update(_read_header(shard))
        _listed[source] = tensors
    return dict(_listed[source])


def tensor_names(source: ModelSource) -> Collection[str] | None:
    """Return the names, with no download of weights, or None if there are none or the offline cache lacks them."""
    if isinstance(source, GgufSource):
        return source.model.tensors
    try:
        if source.is_on_disk(_SINGLE):
            return list_tensors(source)
        if _SINGLE not in source.names():
            index = source.file(_INDEX)
            if index:
                return _read_index(index)
        if isinstance(source, HubSource):
            return source.remote_tensor_names(_SINGLE)
    except NotCachedError:
        pass
    return None


def has_weights(source: ModelSource) -> bool:
    """Tell whether the model is known to have weights, in any format, or only files that describe them."""
    return any(name.endswith(WEIGHT_SUFFIXES) for name in source.names())


def are_weights_on_disk(source: ModelSource) -> bool:
    try:
        return has_weights(source) and not needs_download(source)
    except NotCachedError:
        return False


def needs_download(source: ModelSource) -> bool:
    """Tell whether some of the weights are only on the Hub. Shards that the commit is known to lack are refused."""
    if isinstance(source, GgufSource):
        return not source.model.is_on_disk
    if not isinstance(source, HubSource) or source.is_on_disk(_SINGLE):
        return False
    may_be_single = not source.lacks(_SINGLE)
    if may_be_single and (_SINGLE in source.names() or source.file(_INDEX) is None):
        return True
    shards = _indexed_shards(source)
    _require_shards(source, shards, missing=[shard for shard in shards if source.lacks(shard)])
    return not all(source.is_on_disk(shard) for shard in shards)


def _read_header(shard: Path) -> dict[str, StoredTensor]:
    try:
        # safetensors checks the header against the file, and keeps the offsets to itself.
        with safe_open(shard, "numpy", backend="pread"), shard.open("rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(header_bytes))
            data_start = file.tell()
    except (SafetensorError, OSError) as error:
        raise BadInputError(
            f"The shard {shard} is truncated or damaged ({error}). Download or copy it again."
        ) from error
    header.pop("__metadata__", None)
    tensors = {}
    shapes: dict[tuple[int, ...], tuple[int, ...]] = {}  # Thousands of experts share one.
    for name, entry in header.items():
        start, end = entry["data_offsets"]
        shape = tuple(entry["shape"])
        tensors[name] = StoredTensor(
            shard=shard,
            dtype=sys.intern(entry["dtype"]),
            shape=shapes.setdefault(shape, shape),
            offset=data_start + start,
            size=end - start,
        )
    return tensors


def _read_index(index: Path) -> dict[str, str]:
    """Return the name of each tensor's shard."""
    return Config.read(index, str(index), largest=256 * MIB).get("weight_map", dict[str, str])


def _shards(source: ModelSource) -> list[Path]:
    """Return the paths of all the shards, downloading them if need be."""
    # Saving a model whole over a sharded one can leave the old index behind, so the single file wins.
    single = source.file(_SINGLE)
    if single:
        return [single]
    shards = _indexed_shards(source)
    source.download(shards)
    paths = {name: source.file(name) for name in shards}
    _require_shards(source, shards, missing=[name for name, path in paths.items() if path is None])
    return [path for path in paths.values() if path]


def _indexed_shards(source: ModelSource) -> list[str]:
    """Return the names of the shards that the index lists."""
    index = source.file(_INDEX)
    if index is None:
        raise BadInputError(
            f"{source.name} has no {_SINGLE} and no {_INDEX}. Snug reads only safetensors and GGUF: download or "
            "convert the weights, or use --load-format dummy for random ones."
        )
    return sorted(set(_read_index(index).values()))


def _require_shards(source: ModelSource, shards: list[str], missing: list[str]) -> None:
    if missing:
        raise BadInputError(
            f"{source.name} is missing {len(missing)} of the {len(shards)} shards that its index lists, "
            f"first {missing[0]}. Finish the download or the copy."
        )
