"""A rank's blocks take their parameters from here."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from snugllm.checkpoint.strided import Strand
from snugllm.kernels import native
from snugllm.kernels.codecs.matrix import Layout, Matrix
from snugllm.model.memory.arena import Arena, torch_dtype
from snugllm.model.weights.conversions import checked_choices, checked_positive
from snugllm.model.weights.sources import MOST_READ, MOST_RECODED, Parameter, Role, Source, StoredMatrix, is_recoded
from snugllm.model.weights.tables import in_shards, table_format
from snugllm.spec.errors import BadInputError
from snugllm.spec.formats import DECODED, GPT_OSS_MXFP4, PLAIN, WHOLE, DType, GgufFormat, PartName, WeightFormat
from snugllm.spec.placement import UNSHARDED, Cut, Shard
from snugllm.spec.quantisation import Quantisation, cache_scale_names
from snugllm.spec.sizes import ceil_div

Rows: TypeAlias = int | Cut | tuple[Cut, ...]
"""A rank has all of a module's rows, one run of them, or several runs."""

Modules: TypeAlias = Mapping[str, Rows]
"""These are the names of modules, and the rows of each, which are joined in order."""

_MOST_ELEMENTS = 2**44


class Stack(NamedTuple):
    """A stack holds some of a layer's experts."""

    entries: Cut
    in_host: bool = False
    interleaved: bool = False  # whether one tensor of all the experts is in gpt-oss's order, which `_interleaved` gives


class _Joined(NamedTuple):
    """This is one module's share of a joined tensor."""

    name: str
    first: int  # where the rank's rows of it start
    rows: Cut


class Weights:
    """It takes each parameter's memory from the arena, and notes what will fill it."""

    def __init__(self, arena: Arena, dtype: DType, quantisation: Quantisation, shard: Shard = UNSHARDED) -> None:
        self.arena = arena
        self.shard = shard
        self.dtype = torch_dtype(dtype)
        self.parameters: list[Parameter] = []
        self.format_names: dict[str, None] = {}  # in use, in the order met
        self._quantisation = quantisation

    def format_of(self, module: str) -> WeightFormat:
        return self._quantisation.format_of([f"{module}.weight"])

    def plain(
        self,
        names: Sequence[str],
        shape: tuple[int | Cut, *tuple[int, ...]],
        role: Role,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Return a tensor that is never quantised, and is stored under any one of `names`."""
        rows = Cut.of(shape[0])
        rest = shape[1:]
        tensor = self._take((len(rows), *rest), dtype or self.dtype)
        alternatives = [[Source.plain(name, rows, rest)] for name in names]
        piece = min(rows.whole * math.prod(rest), MOST_READ)
        self.parameters.append(Parameter(tensor, role, lambda: alternatives, piece))
        return tensor

    def padded(self, name: str, entries: Cut, *, to: int) -> Tensor:
        """Return a vector in float32, which a checkpoint may have padded to a greater length."""
        tensor = self._take((len(entries),), torch.float32)
        longest = max(entries.whole, to)
        sources = [Source.plain(name, entries)._replace(shapes=((entries.whole,), (longest,)))]
        self.parameters.append(Parameter(tensor, "bias", lambda: [sources], piece=longest))
        return tensor

    def offsets(self, name: str, length: int) -> Tensor:
        """Return a vector of integers, as int32."""
        return self._integers(name, (length,), torch.int32, dummy=lambda _: torch.zeros(()))

    def multipliers(self, name: str, length: int) -> Tensor:
        """Return the int64 factors of a hash."""

        def dummy(generator: torch.Generator) -> Tensor:
            return torch.randint(2**44, (length,), generator=generator, device=generator.device)

        return self._integers(name, (length,), torch.int64, dummy, convert=checked_positive)

    def choices(self, name: str, shape: tuple[int, int], *, among: int) -> Tensor:
        """Return an int32 table, each of whose rows has distinct numbers below `among`."""

        def dummy(generator: torch.Generator) -> Tensor:
            firsts = torch.randint(among, (shape[0], 1), generator=generator, device=generator.device)
            return (firsts + torch.arange(shape[1], device=generator.device) * (among // shape[1])) % among

        return self._integers(name, shape, torch.int32, dummy, convert=partial(checked_choices, among))

    def joined(self, lengths: Modules, role: Role) -> Tensor:
        """Return vectors, end to end."""
        joined = _join(lengths)
        tensor = self._take((sum(len(each.rows) for each in joined),), self.dtype)
        sources = [Source.plain(each.name, each.rows, first=each.first) for each in joined]
        self.parameters.append(
            Parameter(tensor, role, lambda: [sources], piece=max(each.rows.whole for each in joined))
        )
        return tensor

    def taps(self, name: str, channels: Cut, taps: int) -> Tensor:
        """Return the weights of a depthwise convolution, as [taps, channels] in float32."""
        tensor = self._take((taps, len(channels)), torch.float32)
        sources = [Source.taps(name, channels, taps)]
        self.parameters.append(Parameter(tensor, "matrix", lambda: [sources], piece=channels.whole * taps))
        return tensor

    def cache_scales(self, attention: str, sides: Sequence[Literal["k", "v"]], heads: Cut) -> Tensor | None:
        """Return the calibrated scales of an fp8 KV cache as [sides, heads], if there are any. A missing one is 1."""
        if not any(self._quantisation.scales_cache(attention, side) for side in sides):
            return None
        tensor = self._take((len(sides), len(heads)), torch.float32).fill_(1)
        for side, row in zip(sides, tensor, strict=True):
            stored = [[Source.cache_scales(name, heads)] for name in cache_scale_names(attention, side)]
            self.parameters.append(Parameter(row, "cache", [[], *stored].copy, piece=heads.whole))
        return tensor

    def matrix(self, modules: Modules, columns: int | Cut) -> Matrix:
        """Return the rows of these modules, which share a format, as one matrix."""
        joined = _join(modules)
        stored = [StoredMatrix(f"{each.name}.weight", each.first, each.rows) for each in joined]
        return self._matrix(self.format_of(joined[0].name), lambda: [stored], modules, columns)

    def scorer(self, names: Sequence[str], rows: int | Cut, columns: int, role: Role) -> Matrix:
        """Return a router, the head or the embedding, under any one of `names`. Writers seldom quantise these."""
        stored_as = self._quantisation.format_of(names, usually_quantised=False)
        alternatives = [[StoredMatrix(name, 0, Cut.of(rows))] for name in names]
        return self._matrix(stored_as, lambda: alternatives, {names[0]: rows}, columns, role)

    def scorers(self, names: Sequence[str], rows: int, columns: int, *, last: str, copies: int) -> list[Matrix]:
        """Return a router, followed by copies of the one row of `last`. They are one matrix if their formats agree."""
        stored_as = self._quantisation.format_of(names, usually_quantised=False)
        last_stored_as = self._quantisation.format_of([last], usually_quantised=False)
        if last_stored_as != stored_as or stored_as != PLAIN:
            return [self.scorer(names, rows, columns, "router"), self.scorer([last], 1, columns, "router")]
        repeated = [StoredMatrix(last, rows + index, Cut.of(1)) for index in range(copies)]
        alternatives = [[StoredMatrix(name, 0, Cut.of(rows)), *repeated] for name in names]
        return [self._matrix(PLAIN, lambda: alternatives, {names[0]: rows, last: copies}, columns, "router")]

    def table(
        self, name: str, rows: Cut, columns: int, shards: int, stated: WeightFormat | None, *, in_host: bool
    ) -> Matrix:
        """Return a large table, which is stored whole or in so many shards."""
        stored_as = stated or table_format(self._quantisation, name)
        _require_whole_groups(stored_as, name, Cut.of(columns))
        layout = _layout(stored_as, [rows], columns)
        if stored_as.block[0] == WHOLE:
            layout = replace(layout, scale_rows=len(rows))
        whole = StoredMatrix(f"{name}.weight", 0, rows, is_table=True)
        return self._parts(
            stored_as,
            alternatives=lambda: [in_shards(name, rows, shards), [whole]],
            layout=layout,
            stored_layout=replace(layout, rows=ceil_div(rows.whole, shards)),
            across=Cut.of(columns),
            role="embedding",
            line="ngram_table" if in_host else "weights",
        )

    def format_of_stack(self, modules: Modules, whole: Sequence[str]) -> WeightFormat:
        """Return the format in which `stack` holds these."""
        formats = [self._quantisation.format_of([f"{name.format(0)}.weight", *whole]) for name in modules]
        is_mixed_gguf = len(set(formats)) > 1 and any(isinstance(each, GgufFormat) for each in formats)
        return DECODED if is_mixed_gguf else formats[0]

    def stack(
        self, stack: Stack, modules: Modules, columns: int | Cut, whole: Sequence[str], last: Modules | None = None
    ) -> Matrix:
        """Return matrices that are stored one by one, with their index for {} in `modules`, or as one of `whole`.

        The modules in `last`, which have the same rows and format, make one more matrix.
        """
        joined = _join(modules)
        stored_as = self.format_of_stack(modules, whole)
        count = len(stack.entries)

        def alternatives() -> list[list[StoredMatrix]]:
            singly = [
                StoredMatrix(f"{each.name}.weight", each.first, each.rows, numbers=stack.entries.own) for each in joined
            ]
            if stack.interleaved:
                at_once = _interleaved(whole, joined, stack.entries, stored_as)
            else:
                at_once = [_fused(name, joined, stack.entries) for name in whole]
            after = [StoredMatrix(f"{each.name}.weight", each.first, each.rows, count) for each in _join(last or {})]
            return [stored + after for stored in (singly, *at_once)]

        slots = count + bool(last)
        return self._matrix(stored_as, alternatives, modules, columns, slots=slots, in_host=stack.in_host)

    def stacked_biases(self, stack: Stack, modules: Modules, whole: Sequence[str]) -> Tensor:
        """Return the biases of the stack with these arguments. A tensor of all of them is named as in gpt-oss."""
        joined = _join(modules)
        entries = stack.entries
        length = sum(each.rows.whole for each in joined)
        line = "experts" if stack.in_host else "weights"
        tensor = self._take((len(entries), sum(len(each.rows) for each in joined)), self.dtype, line)

        def alternatives() -> list[list[Source]]:
            singly = []
            for place, entry in enumerate(entries.own):
                for each in joined:
                    source = Source.plain(f"{each.name.format(entry)}.bias", each.rows, first=each.first)
                    singly.append(source._replace(region=(place, *source.region)))
            return [singly] + [_interleaved_biases(f"{name}_bias", joined, entries) for name in whole]

        self.parameters.append(Parameter(tensor, "bias", alternatives, piece=length))
        return tensor

    def _matrix(
        self,
        stored_as: WeightFormat,
        alternatives: Callable[[], list[list[StoredMatrix]]],
        modules: Modules,
        columns: int | Cut,
        role: Role = "matrix",
        *,
        slots: int | None = None,
        in_host: bool = False,
    ) -> Matrix:
        heights = [each.rows for each in _join(modules)]
        across = Cut.of(columns)
        _require_whole_groups(stored_as, next(iter(modules)), across)
        return self._parts(
            stored_as,
            alternatives,
            layout=_layout(stored_as, heights, len(across)),
            stored_layout=_layout(stored_as, [Cut.of(rows.whole) for rows in heights], across.whole),
            across=across,
            role=role,
            line="experts" if in_host else "weights",
            entries=() if slots is None else (slots,),
            joined=1 if slots is None else len(modules),
        )

    def _parts(
        self,
        stored_as: WeightFormat,
        alternatives: Callable[[], list[list[StoredMatrix]]],
        *,
        layout: Layout,
        stored_layout: Layout,
        across: Cut,
        role: Role,
        line: str,
        entries: tuple[int, ...] = (),
        joined: int = 1,
    ) -> Matrix:
        """Take a matrix's tensors from a line of the ledger. No read is larger than a matrix of the `stored_layout`."""
        self.format_names[stored_as.name] = None
        codebook = layout.codec.codebook

        def sources(name: PartName) -> list[list[Source]]:
            if name == "extras" and codebook is not None:
                return [[]]
            return [
                [source for each in stored for source in each.sources(name, stored_as, layout, across)]
                for stored in alternatives()
            ]

        tensors: dict[str, Tensor] = {}
        for name in layout.tensors if is_recoded(stored_as) else stored_as.named_parts:
            spec = layout.tensors[name]
            tensor = self._take(entries + spec.shape, spec.dtype or self.dtype, line)
            if name == "extras" and codebook is not None:
                tensor.copy_(codebook)
            parameter = Parameter(
                tensor,
                role=role if name == "values" else name,
                alternatives=partial(sources, name),
                piece=_largest_read(stored_as, name, stored_layout),
                layout=layout,
                matrix_role=role,
                is_recoded=is_recoded(stored_as) or stored_as == DECODED,
            )
            self.parameters.append(parameter)
            tensors[name] = tensor
        matrix = Matrix(layout, **tensors)
        native.place(matrix, parts=joined)
        return matrix

    def _integers(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        dummy: Callable[[torch.Generator], Tensor],
        convert: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        tensor = self._take(shape, dtype)
        sources = [Source(name, shapes=(shape,), dtypes=("I64", "I32"), convert=convert)]
        self.parameters.append(Parameter(tensor, "integers", lambda: [sources], piece=5 * tensor.numel(), dummy=dummy))
        return tensor

    def _take(self, shape: tuple[int, ...], dtype: torch.dtype, line: str = "weights") -> Tensor:
        if math.prod(shape) > _MOST_ELEMENTS:
            raise BadInputError(f"The config's sizes call for a tensor of {list(shape)}, which no model has.")
        return self.arena.take(line, shape, dtype)


def _require_whole_groups(stored_as: WeightFormat, module: str, columns: Cut) -> None:
    grain = stored_as.grain
    if stored_as.whole_groups and any(end % grain for end in (columns.whole, columns.own.start, columns.own.stop)):
        raise BadInputError(
            f"{module.format(0)} has {columns.whole} columns, which cannot be held in whole {stored_as.name} blocks "
            f"of {grain}. Check that the config belongs to these weights, or list the module among its exceptions."
        )


def _largest_read(stored_as: WeightFormat, name: PartName, unsharded: Layout) -> int:
    if is_recoded(stored_as) or stored_as == DECODED:
        return min(unsharded.rows * unsharded.columns, max(MOST_RECODED, unsharded.columns))
    elements = math.prod(unsharded.tensors[name].shape)
    return min(elements, MOST_READ) if name == "values" and stored_as.values.by_rows else elements


def _layout(stored_as: WeightFormat, heights: Sequence[Cut], columns: int) -> Layout:
    """Return the layout of joined matrices. No block of scales may straddle a join, or a cut between two ranks."""
    height, group = stored_as.block
    joins = [rows.whole for rows in heights[:-1]]
    cuts = [rows.grain for rows in heights]
    return Layout(
        stored_as.kind,
        rows=sum(len(rows) for rows in heights),
        columns=columns,
        scale_rows=1 if height == WHOLE else math.gcd(height, *joins, *cuts),
        group=group if group < columns else WHOLE,
    )


def count_rows(rows: Rows) -> int:
    return sum(len(run) for run in _runs(rows))


def _runs(rows: Rows) -> tuple[Cut, ...]:
    return rows if isinstance(rows, tuple) else (Cut.of(rows),)


def _join(modules: Modules) -> list[_Joined]:
    joined = []
    first = 0
    for name, height in modules.items():
        for rows in _runs(height):
            joined.append(_Joined(name, first, rows))
            first += len(rows)
    return joined


def _fused(name: str, joined: Sequence[_Joined], entries: Cut) -> list[StoredMatrix]:
    """Find the same rows in one stack that has all the modules. If they are all of it, one read does."""
    total = sum(each.rows.whole for each in joined)
    if sum(len(each.rows) for each in joined) == total:
        return [StoredMatrix(name, 0, Cut.of(total), entries=entries)]
    stored = []
    start = 0
    for each in joined:
        own = range(start + each.rows.own.start, start + each.rows.own.stop)
        stored.append(StoredMatrix(name, each.first, Cut(total, own), entries=entries))
        start += each.rows.whole
    return stored


def _interleaved(
    names: Sequence[str], joined: Sequence[_Joined], entries: Cut, stored_as: WeightFormat
) -> list[list[StoredMatrix]]:
    """Find the same rows in gpt-oss's stacks, where the modules' rows take turns. Unquantised, they are transposed."""
    is_plain = stored_as.values == PLAIN.values
    if not is_plain and stored_as != GPT_OSS_MXFP4:
        return []
    strands = [Strand(index, len(joined), transposed=is_plain) for index in range(len(joined))]
    return [
        [
            StoredMatrix(name, each.first, each.rows, entries=entries, strand=strand)
            for each, strand in zip(joined, strands, strict=True)
        ]
        for name in names
    ]


def _interleaved_biases(name: str, joined: Sequence[_Joined], entries: Cut) -> list[Source]:
    turns = len(joined)
    return [
        Source(
            name,
            shapes=((entries.whole, turns * each.rows.whole),),
            region=(slice(each.first, each.first + len(each.rows)),),
            convert=itemgetter(slice(turns * each.rows.own.start + turn, turns * each.rows.own.stop, turns)),
            entries=entries.own,
        )
        for turn, each in enumerate(joined)
    ]
