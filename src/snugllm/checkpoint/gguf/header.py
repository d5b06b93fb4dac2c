"""This reads the header of one GGUF file: its metadata, and where its tensors lie.

The `gguf` package gives the tables of types, but its own reader is not used. That takes 15 seconds and 500 MB for
Qwen's vocabulary, needs the whole file on disk, and believes any count.
"""

import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from snugllm.checkpoint.gguf.files import Files
from snugllm.checkpoint.stored import StoredTensor
from snugllm.spec.errors import BadInputError
from snugllm.spec.sizes import KIB, MIB, format_size, round_up

_MAGIC = b"GGUF"
_POINTER = b"version https://git-lfs"
_VERSIONS = (2, 3)
_FIRST_READ = 64 * KIB  # It holds the header of any part but the first.

# Published headers have up to 20 MB, 2,000 tensors and 1.3 million items.
_LARGEST_HEADER = 128 * MIB
_MOST_KEYS = 2**16
_MOST_TENSORS = 2**16
_MOST_ITEMS = 2**23  # in all the arrays together
_MOST_DIMENSIONS = 4

_LENGTH = struct.Struct("<Q")
_NUMBERS = {
    GGUFValueType.UINT8: "<u1",
    GGUFValueType.INT8: "<i1",
    GGUFValueType.UINT16: "<u2",
    GGUFValueType.INT16: "<i2",
    GGUFValueType.UINT32: "<u4",
    GGUFValueType.INT32: "<i4",
    GGUFValueType.UINT64: "<u8",
    GGUFValueType.INT64: "<i8",
    GGUFValueType.FLOAT32: "<f4",
    GGUFValueType.FLOAT64: "<f8",
    GGUFValueType.BOOL: "?",
}


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]  # by GGUF's names, with shapes in PyTorch's order


def is_gguf(path: Path) -> bool:
    """Tell whether a path is meant for a GGUF file. Some tools keep them under names without the suffix."""
    if not path.is_file():
        return False
    if path.suffix.lower() == ".gguf":
        return True
    try:
        with path.open("rb") as file:
            return file.read(len(_MAGIC)) == _MAGIC
    except OSError:  # Whoever reads it next reports that.
        return False


def read_header(files: Files, name: str) -> Header:
    """Read a file's header, and refuse it unless the file holds all that it lists."""
    reader = _Reader(files, name)
    _check_format(reader)
    tensor_count = reader.count("tensors", most=_MOST_TENSORS)
    key_count = reader.count("metadata keys", most=_MOST_KEYS)
    metadata = {}
    for _ in range(key_count):
        key = reader.text()
        if key in metadata:
            raise reader.damaged(f"it has the key {key!r:.80} twice")
        metadata[key] = reader.value()
    entries = [_read_entry(reader) for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
        raise reader.damaged(f"its alignment is {alignment!r:.80}, which is no power of two")
    data_start = round_up(reader.position, alignment)
    tensors = {}
    end = 0
    for entry in sorted(entries, key=lambda entry: entry.offset):
        if entry.name in tensors:
            raise reader.damaged(f"it has the tensor {entry.name:.80} twice")
        if entry.offset < end:
            raise reader.damaged(f"the tensor {entry.name:.80} overlaps another")
        end = entry.offset + entry.size
        tensors[entry.name] = StoredTensor(
            files.folder / name, entry.dtype, entry.shape, offset=data_start + entry.offset, size=entry.size
        )
    if tensors and data_start + end > reader.file_size:
        raise reader.truncated(f"its tensors need {data_start + end:,}")
    return Header(metadata, tensors)


class _Reader:
    """A reader takes a header's values in turn. The header does not give its own length, so reads grow as needed."""

    def __init__(self, files: Files, name: str) -> None:
        self.origin = files.origin(name)
        self.file_size = files.size(name)
        self.position = 0
        self._files = files
        self._name = name
        self._held = b""
        self._items = 0

    def peek(self, size: int) -> bytes:
        """Return the file's first bytes, or as many as it has."""
        self._hold(min(size, self.file_size))
        return self._held[:size]

    def take(self, size: int) -> bytes:
        start = self.position
        self.position += size
        if self.position > len(self._held):
            self._hold(self.position)
        return self._held[start : self.position]

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self, what: str, *, most: int) -> int:
        count = self.integer(8)
        if count > most:
            raise self.damaged(f"its header claims {count:,} {what}, and the limit is {most:,}")
        return count

    def text(self) -> str:
        (length,) = _LENGTH.unpack(self.take(_LENGTH.size))
        return self.take(length).decode(errors="replace")

    def value(self) -> Any:
        kind = self.integer(4)
        if kind == GGUFValueType.ARRAY:
            return self._array()
        if kind == GGUFValueType.STRING:
            return self.text()
        number = self._numbers(kind, count=1)[0]
        # The shortest decimal that gives a float32 is what its writer had, such as 1e-05.
        return float(str(number)) if kind == GGUFValueType.FLOAT32 else number.item()

    def damaged(self, problem: str) -> BadInputError:
        return BadInputError(f"{self.origin} is damaged: {problem}. Download or convert it again.")

    def truncated(self, need: str) -> BadInputError:
        return BadInputError(
            f"{self.origin} is truncated: it has {self.file_size:,} bytes, and {need}. Download or copy it again."
        )

    def _array(self) -> Any:
        kind = self.integer(4)
        count = self.integer(8)
        self._items += count
        if self._items > _MOST_ITEMS:
            raise self.damaged(f"its arrays claim {self._items:,} items, and the limit is {_MOST_ITEMS:,}")
        if kind == GGUFValueType.STRING:
            return [self.text() for _ in range(count)]
        return self._numbers(kind, count).tolist()

    def _numbers(self, kind: int, count: int) -> np.ndarray:
        if kind not in _NUMBERS:
            raise self.damaged(f"its metadata has a value of the unknown type {kind}")
        dtype = np.dtype(_NUMBERS[GGUFValueType(kind)])
        return np.frombuffer(self.take(count * dtype.itemsize), dtype)

    def _hold(self, size: int) -> None:
        """Have at least the file's first `size` bytes at hand."""
        if size > _LARGEST_HEADER:
            raise self.damaged(f"its header claims {size:,} bytes, and the limit is {format_size(_LARGEST_HEADER)}")
        held = len(self._held)
        wanted = min(max(size, _FIRST_READ, 4 * held), self.file_size, _LARGEST_HEADER)
        if held < size <= wanted:
            self._held += self._files.read(self._name, held, wanted - held)
        if len(self._held) < size:
            raise self.truncated("ends inside its header")


class _Entry(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int  # from the start of the data
    size: int


def _check_format(reader: _Reader) -> None:
    start = reader.peek(len(_POINTER))
    if start == _POINTER:
        raise BadInputError(
            f"{reader.origin} is only a Git LFS pointer to the model. Run `git lfs pull`, or download the file itself."
        )
    if not _MAGIC.startswith(start[: len(_MAGIC)]):
        raise BadInputError(f"{reader.origin} is not GGUF: it begins with {start[:16]!r}. Download it again.")
    reader.take(len(_MAGIC))
    raw = reader.take(4)
    if int.from_bytes(raw, "big") in _VERSIONS:
        raise BadInputError(f"{reader.origin} is big-endian, which Snug does not support. Use a little-endian file.")
    version = int.from_bytes(raw, "little")
    if version not in _VERSIONS:
        raise BadInputError(
            f"{reader.origin} is in version {version} of GGUF, and Snug reads 2 and 3. Convert the model again."
        )


def _read_entry(reader: _Reader) -> _Entry:
    name = reader.text()
    dimensions = reader.integer(4)
    if not 1 <= dimensions <= _MOST_DIMENSIONS:
        raise reader.damaged(f"the tensor {name:.80} claims {dimensions:,} dimensions")
    shape = tuple(reversed([reader.integer(8) for _ in range(dimensions)]))
    number = reader.integer(4)
    offset = reader.integer(8)
    if number not in GGML_QUANT_SIZES:
        raise BadInputError(
            f"The tensor {name:.80} in {reader.origin} has the unknown type {number}. "
            "It may be of a fork of llama.cpp, or newer than Snug. Use another quantisation."
        )
    kind = GGMLQuantizationType(number)
    block, block_bytes = GGML_QUANT_SIZES[kind]
    if 0 in shape or shape[-1] % block:
        raise reader.damaged(f"the tensor {name:.80} has the shape {list(shape)}, which {kind.name} cannot have")
    return _Entry(name, kind.name, shape, offset, size=math.prod(shape) // block * block_bytes)
