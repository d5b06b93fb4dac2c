"""The loader fills a model's parameters, from a checkpoint or at random."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from snugllm.checkpoint.shards import StoredTensor
from snugllm.kernels.fp8 import FP8
from snugllm.model.weights.file_cache import release_piece, release_shards
from snugllm.model.weights.matching import Match
from snugllm.model.weights.sources import MOST_READ, READERS, Parameter, Role, Source
from snugllm.spec.machine import Gpu
from snugllm.system.console import progress_bar

_TYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": FP8,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I32": torch.int32,
    "U8": torch.uint8,
}

# Large embeddings keep tokens distinct through the layers, so that routing spreads as in a trained model.
_DUMMY_DEVIATIONS: dict[Role, float] = {"embedding": 4, "head": 0.02, "router": 0.02, "matrix": 0.01, "bias": 0.01}


def load(matches: Sequence[Match], gpu: Gpu | None) -> None:
    """Stream the checkpoint in the order of its files, a piece for each reader at a time."""
    unified = gpu is not None and gpu.unified

    @torch.inference_mode()  # It holds for one thread only.
    def fill(target: Tensor, piece: StoredTensor, source: Source) -> None:
        values = _read(piece, source.columns)
        if unified:
            release_piece(piece)
        if source.convert:
            values = source.convert(values)
        if source.codec and gpu:
            source.codec.adapt(values, gpu)
        target.copy_(values)

    queued: deque[Future[None]] = deque()
    total = sum(match.stored.size for match in matches)
    with progress_bar("Loading weights", total) as advance, ThreadPoolExecutor(READERS) as readers:
        for match in sorted(matches, key=lambda match: (match.stored.shard, match.stored.offset)):
            pieces = list(_pieces(match))
            for piece, target in pieces:
                queued.append(readers.submit(fill, target, piece, match.source))
                if len(queued) > 2 * READERS:  # An error or Ctrl-C then has little to wait for.
                    queued.popleft().result()
                advance(match.stored.size // len(pieces))
        for each in queued:
            each.result()
    if unified:  # The system has also read ahead, into parts that this rank has no use for.
        release_shards(match.stored for match in matches)


def _read(piece: StoredTensor, columns: range | None) -> Tensor:
    if columns is None:
        return torch.from_numpy(piece.read()).view(_TYPES[piece.dtype]).view(piece.shape)
    return torch.from_numpy(piece.read_columns(columns)).view(_TYPES[piece.dtype])


def _pieces(match: Match) -> Iterator[tuple[StoredTensor, Tensor]]:
    """Yield each read, and what it fills: an entry of a stack at most, and only some rows if the format allows."""
    whole, source, tensor = match
    if not source.entries:
        yield from _runs_of_rows(whole, source, tensor[source.region])
        return
    for index, entry in zip(source.entries, tensor, strict=True):
        yield from _runs_of_rows(whole.entry(index), source, entry[source.region])


def _runs_of_rows(stored: StoredTensor, source: Source, target: Tensor) -> Iterator[tuple[StoredTensor, Tensor]]:
    if source.rows is None:
        yield stored, target
    elif source.at_once:
        yield stored.rows(source.rows), target
    else:
        step = max(1, MOST_READ * stored.shape[0] // stored.size)
        for first in range(0, len(source.rows), step):
            yield stored.rows(source.rows[first : first + step]), target[first : first + step]


def load_dummy(parameters: Sequence[Parameter]) -> None:
    """Fill the parameters at random, with the same numbers each time."""
    device = parameters[0].tensor.device
    generator = torch.Generator(device).manual_seed(0)
    with progress_bar("Making weights", sum(parameter.tensor.nbytes for parameter in parameters)) as advance:
        for parameter in parameters:
            tensor = parameter.tensor
            if tensor.device == device:
                _fill_dummy(tensor, parameter, generator)
            else:  # A CPU would take minutes over the experts in its memory.
                for entry in tensor:
                    entry.copy_(_fill_dummy(torch.empty_like(entry, device=device), parameter, generator))
            advance(tensor.nbytes)


def _fill_dummy(tensor: Tensor, parameter: Parameter, generator: torch.Generator) -> Tensor:
    deviation = _DUMMY_DEVIATIONS.get(parameter.role, _DUMMY_DEVIATIONS["matrix"])
    if parameter.layout:
        parameter.layout.codec.fill_dummy(parameter.part, tensor, deviation=deviation, generator=generator)
    elif parameter.role == "norm":
        tensor.fill_(1)
    else:
        tensor.normal_(0, deviation, generator=generator)
    return tensor
