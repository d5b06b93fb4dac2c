"""Filling a model's parameters, from a checkpoint or at random."""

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
}

# Large embeddings keep tokens distinct through the layers, so that routing spreads as in a trained model.
_DUMMY_DEVIATIONS: dict[Role, float] = {"embedding": 4, "head": 0.02, "router": 0.02, "matrix": 0.01, "bias": 0.01}
_DUMMY_SCALES = {FP8: 0.01 / 0.6, torch.uint8: 0.01 / 4.6}  # over the deviation of the values that are drawn


def load(matches: Sequence[Match], gpu: Gpu | None) -> None:
    """Stream the checkpoint in the order of its files, a piece for each reader at a time."""
    unsigned_zero = gpu is not None and gpu.fp8 == "e4m3fnuz"  # There, the byte of -0 means NaN.
    unified = gpu is not None and gpu.unified

    @torch.inference_mode()  # It holds for one thread only.
    def fill(target: Tensor, piece: StoredTensor, source: Source) -> None:
        values = _read(piece, source.columns)
        if unified:
            release_piece(piece)
        if unsigned_zero and values.dtype == FP8:
            values.view(torch.uint8).masked_fill_(values.view(torch.uint8) == 0x80, 0)
        target.copy_(source.convert(values) if source.convert else values)

    queued: deque[Future[None]] = deque()
    total = sum(match.stored.size for match in matches)
    with progress_bar("Loading weights", total) as advance, ThreadPoolExecutor(READERS) as readers:
        for match in sorted(matches, key=lambda match: (match.stored.shard, match.stored.offset)):
            pieces = list(_pieces(match))
            for piece, target in pieces:
                queued.append(readers.submit(fill, target, piece, match.source))
                if len(queued) > 2 * READERS:  # So that an error or Ctrl-C has little to wait for.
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
    """Each read, and what it fills: an entry of a stack at most, and only some rows if the format allows."""
    whole, source, tensor = match
    entries = zip(map(whole.entry, source.entries), tensor, strict=True) if source.entries else [(whole, tensor)]
    for stored, entry in entries:
        target = entry[source.region]
        if source.rows is None or source.at_once:
            yield stored if source.rows is None else stored.rows(source.rows), target
            continue
        step = max(1, MOST_READ * stored.shape[0] // stored.size)
        for first in range(0, len(source.rows), step):
            yield stored.rows(source.rows[first : first + step]), target[first : first + step]


def load_dummy(parameters: Sequence[Parameter]) -> None:
    device = parameters[0].tensor.device
    generator = torch.Generator(device).manual_seed(0)
    scale = 1.0
    with progress_bar("Making weights", sum(parameter.tensor.nbytes for parameter in parameters)) as advance:
        for parameter in parameters:
            tensor, role = parameter.tensor, parameter.role
            if tensor.device == device:
                _draw(tensor, role, scale, generator)
            else:  # A CPU would take minutes over the experts in its memory.
                for entry in tensor:
                    entry.copy_(_draw(torch.empty_like(entry, device=device), role, scale, generator))
            scale = scale if role == "zero" else _DUMMY_SCALES.get(tensor.dtype, scale)
            advance(tensor.nbytes)


def _draw(tensor: Tensor, role: Role, scale: float, generator: torch.Generator) -> Tensor:
    if tensor.dtype in _DUMMY_SCALES and role != "zero":
        tensor.view(torch.uint8).random_(0, 256, generator=generator)
        if tensor.dtype == FP8:  # Values stay under 2, and are neither NaN nor -0.
            tensor.view(torch.uint8).bitwise_and_(0xBF).bitwise_or_(1)
        return tensor
    if role in _DUMMY_DEVIATIONS:
        return tensor.normal_(0, _DUMMY_DEVIATIONS[role], generator=generator)
    return tensor.fill_({"norm": 1, "zero": 8, "scale": scale}[role])
