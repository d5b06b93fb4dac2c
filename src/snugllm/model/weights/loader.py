"""The loader fills a model's parameters, from a checkpoint or at random."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from snugllm.checkpoint.gguf.rearranged import decoded
from snugllm.checkpoint.stored import StoredTensor
from snugllm.kernels.fp8 import FP8
from snugllm.model.weights.conversions import UnreadableError
from snugllm.model.weights.file_cache import release_piece, release_shards
from snugllm.model.weights.matching import Match
from snugllm.model.weights.sources import MOST_READ, MOST_RECODED, READERS, Parameter, Role, Source
from snugllm.spec.errors import BadInputError
from snugllm.spec.formats import GGUF_FORMATS
from snugllm.spec.machine import Gpu
from snugllm.system.console import progress_bar

_TYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": FP8,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
    **dict.fromkeys(GGUF_FORMATS, torch.uint8),
}

_LEAST_HANDED_OVER = 2**20  # bytes. Over a smaller piece, readers would mostly wait for Python's lock.

# Large embeddings keep tokens distinct through the layers, so that routing spreads as in a trained model.
_DUMMY_DEVIATIONS: dict[Role, float] = {"embedding": 4, "head": 0.02, "router": 0.02, "matrix": 0.01, "bias": 0.01}


class _Fill(NamedTuple):
    """What is read for this source goes to this place."""

    source: Source
    target: Tensor


def load(matches: Sequence[Match], gpu: Gpu | None) -> None:
    """Stream the checkpoint in the order of its files, a piece for each reader at a time."""
    unified = gpu is not None and gpu.unified

    @torch.inference_mode()  # It holds for one thread only.
    def fill(piece: StoredTensor, fills: Sequence[_Fill]) -> None:
        stored = _read(piece, fills[0].source)
        if unified:
            release_piece(piece)
        for source, target in fills:
            values = _converted(stored, source)
            if source.codec and gpu:
                source.codec.adapt(values, gpu)
            target.copy_(values)

    queued: deque[Future[None]] = deque()
    groups = _sharing_reads(matches)
    total = sum(group[0].stored.size for group in groups)
    with progress_bar("Loading weights", total) as advance, ThreadPoolExecutor(READERS) as readers:
        for group in groups:
            pieces = list(_pieces(group))
            for piece, fills in pieces:
                if piece.size < _LEAST_HANDED_OVER:
                    fill(piece, fills)
                else:
                    queued.append(readers.submit(fill, piece, fills))
                if len(queued) > 2 * READERS:  # An error or Ctrl-C then has little to wait for.
                    queued.popleft().result()
                advance(group[0].stored.size // len(pieces))
        for each in queued:
            each.result()
    if unified:  # The system has also read ahead, into parts that this rank has no use for.
        release_shards(match.stored for match in matches)


def _sharing_reads(matches: Sequence[Match]) -> list[list[Match]]:
    """Group the matches that take the same bytes, as the parts of a GGUF matrix do, so that one read serves all."""
    groups = defaultdict(list)
    for match in sorted(matches, key=lambda match: (match.stored.shard, match.stored.offset)):
        source = match.source
        groups[match.stored.shard, source.name, source.entries, source.strand, source.rows, source.columns].append(
            match
        )
    return list(groups.values())


def _read(piece: StoredTensor, source: Source) -> Tensor:
    """Return a piece in its own type, or as bytes if it is in blocks. Those are decoded for a plain source."""
    columns = source.columns
    if piece.dtype not in source.dtypes:
        weights = torch.from_numpy(decoded(piece))
        return weights if columns is None else weights[:, columns.start : columns.stop]
    if columns is None:
        return torch.from_numpy(piece.read()).view(_TYPES[piece.dtype]).view(piece.shape)
    return torch.from_numpy(piece.read_columns(columns)).view(_TYPES[piece.dtype])


def _converted(stored: Tensor, source: Source) -> Tensor:
    try:
        return source.convert(stored) if source.convert else stored
    except UnreadableError as error:
        raise BadInputError(f"The tensor {source.name} {error}. Use another checkpoint.") from error


def _pieces(group: Sequence[Match]) -> Iterator[tuple[StoredTensor, list[_Fill]]]:
    """Yield each read, and what it fills: an entry of a stack at most, and only some rows if the format allows."""
    whole, first, _ = group[0]
    if not first.entries:
        yield from _runs_of_rows(whole, [_Fill(source, tensor[source.region]) for _, source, tensor in group])
        return
    for place, index in enumerate(first.entries):
        fills = [_Fill(source, tensor[place][source.region]) for _, source, tensor in group]
        entry = whole.entry(index)
        yield from _runs_of_rows(first.strand.within(entry) if first.strand else entry, fills)


def _runs_of_rows(stored: StoredTensor, fills: list[_Fill]) -> Iterator[tuple[StoredTensor, list[_Fill]]]:
    source = fills[0].source
    if source.rows is None:
        yield stored, fills
    elif source.at_once:
        yield stored.rows(source.rows), fills
    else:
        step = _rows_at_a_time(stored, source)
        for first in range(0, len(source.rows), step):
            run = slice(first, first + step)
            own = [_Fill(each, target[:, run] if each.by_group else target[run]) for each, target in fills]
            yield stored.rows(source.rows[run]), own


def _rows_at_a_time(stored: StoredTensor, source: Source) -> int:
    if source.is_recoded or stored.dtype in GGUF_FORMATS:
        return max(1, MOST_RECODED // stored.shape[1])
    return max(1, MOST_READ * stored.shape[0] // stored.size)


def load_dummy(parameters: Sequence[Parameter]) -> None:
    """Fill the parameters at random, with the same numbers each time."""
    device = parameters[0].tensor.device
    generator = torch.Generator(device).manual_seed(0)
    with progress_bar("Making weights", sum(parameter.tensor.nbytes for parameter in parameters)) as advance:
        for parameter in parameters:
            tensor = parameter.tensor
            if tensor.device == device:
                _fill_dummy(tensor, parameter, generator)
            else:  # A CPU would take minutes over the experts and tables in its memory.
                for piece in tensor if tensor.ndim == 3 else tensor.view(-1).split(MOST_READ):
                    piece.copy_(_fill_dummy(torch.empty_like(piece, device=device), parameter, generator))
            advance(tensor.nbytes)


def _fill_dummy(tensor: Tensor, parameter: Parameter, generator: torch.Generator) -> Tensor:
    deviation = _DUMMY_DEVIATIONS.get(parameter.matrix_role or parameter.role, _DUMMY_DEVIATIONS["matrix"])
    if parameter.layout:
        parameter.layout.codec.fill_dummy(parameter.part, tensor, deviation=deviation, generator=generator)
    elif parameter.role in ("norm", "cache"):
        tensor.fill_(1)
    elif parameter.dummy:
        tensor.copy_(parameter.dummy(generator))
    else:
        tensor.normal_(0, deviation, generator=generator)
    return tensor
