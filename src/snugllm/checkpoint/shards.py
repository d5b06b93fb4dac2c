"""What a checkpoint's safetensors files hold, from their headers alone."""

from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from snugllm.checkpoint.config import Config
from snugllm.checkpoint.source import ModelSource
from snugllm.spec.errors import BadInputError
from snugllm.spec.sizes import MIB

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"


@dataclass(frozen=True)
class StoredTensor:
    shard: Path
    dtype: str  # safetensors' name for it, as in BF16
    shape: tuple[int, ...]


def list_tensors(source: ModelSource) -> dict[str, StoredTensor]:
    """This downloads the shards of a model on the Hub."""
    tensors = {}
    for shard in _shards(source):
        try:
            with safe_open(shard, "numpy", backend="pread") as file:
                for name in file.offset_keys():
                    header = file.get_slice(name)
                    tensors[name] = StoredTensor(shard, header.get_dtype(), tuple(header.get_shape()))
        except (SafetensorError, OSError) as error:
            raise BadInputError(
                f"The shard {shard} is truncated or damaged ({error}). Download or copy it again."
            ) from error
    return tensors


def _shards(source: ModelSource) -> list[Path]:
    # Saving a model whole over a sharded one can leave the old index behind, so the single file wins.
    if single := source.file(_SINGLE):
        return [single]
    if (index := source.file(_INDEX)) is None:
        raise BadInputError(
            f"{source.name} has no {_SINGLE} and no {_INDEX}. Snug reads only safetensors: download or "
            "convert the weights, or use --load-format dummy for random ones."
        )
    weight_map = Config.read(index, str(index), largest=256 * MIB).get("weight_map", dict[str, str])
    shards = {name: source.file(name) for name in sorted(set(weight_map.values()))}
    if missing := [name for name, path in shards.items() if path is None]:
        raise BadInputError(
            f"{source.name} is missing {len(missing)} of the {len(shards)} shards that its index lists, "
            f"first {missing[0]}. Finish the download or the copy."
        )
    return [path for path in shards.values() if path]
