"""One kernel applies rotary positions, with the optional QK norm before them and the cache write after."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugllm.kernels import native
from snugllm.kernels.attention.rings import key_row
from snugllm.kernels.backend import NATIVE, TORCH_ON_CPU, TRITON
from snugllm.kernels.fp8 import as_bytes, narrow, saturated
from snugllm.kernels.launch import Launch, Launcher, power_of_two, present, switches
from snugllm.kernels.norm import normalised, rms_norm
from snugllm.kernels.operation import Operation
from snugllm.kernels.overlap import wait_then_yield
from snugllm.spec.sizes import ceil_div

_PROGRAM_ELEMENTS = 1024


def rotated(x: Tensor, rotations: Tensor, rotary_width: int | None = None) -> Tensor:
    """Turn the start of each head of [tokens, heads, head_dim]: a pair is half of the rotary width apart.

    If that width has more pairs than there are angles, the last ones stay as they are.
    """
    cos, sin = rotations.unsqueeze(1).chunk(2, dim=-1)
    angles = cos.shape[2]
    half = rotary_width // 2 if rotary_width else angles
    low, between, high, rest = x.tensor_split([angles, half, half + angles], dim=-1)
    return torch.cat([low * cos - high * sin, between, high * cos + low * sin, rest], dim=-1)


@dataclass
class RopeAndCache(Operation[Tensor]):
    """Write the keys and values to the cache, and return the queries as [tokens, heads, head_dim].

    Keys and values are divided by any `cache_scales`. Queries are multiplied by their keys', which keeps the scores.
    """

    qkv: Tensor  # [tokens, all heads, head_dim]: queries, keys and values
    cache: Tensor  # [pages, 2, page_size, kv_heads, head_dim]
    rotations: Tensor  # [max positions, 2 * angles] float32: cosines, then sines
    positions: Tensor  # [tokens]
    locations: Tensor  # [tokens] page * page_size + offset, or -1 for padding
    norm_weights: Tensor | None = None  # [2, head_dim] for queries and keys
    eps: float = 0.0
    cache_scales: Tensor | None = None  # [2, kv_heads] float32, for keys and values
    rotary_width: int | None = None  # if it has more pairs than there are angles
    zero_centred: bool = False  # If so, the norms multiply by 1 + weight.
    norms_values: bool = False  # If so, values are normalised too, with no weights.
    gated: bool = False  # If so, each query in `qkv` is followed by a gate, which is left there.
    keys_are_values: bool = False  # If so, `qkv` ends with the keys, and the values are made of those.

    backends = (TRITON, NATIVE, TORCH_ON_CPU)

    def output(self) -> Tensor:
        tokens, all_heads, head_dim = self.qkv.shape
        query_rows = all_heads - self.cache.shape[3] * (1 if self.keys_are_values else 2)
        return self.qkv.new_empty(tokens, query_rows // self._query_stride, head_dim)

    @property
    def _query_stride(self) -> int:
        return 2 if self.gated else 1

    @property
    def _half(self) -> int:
        return (self.rotary_width or self.rotations.shape[1]) // 2

    def reference(self, out: Tensor) -> None:
        _, _, page_size, kv_heads, _ = self.cache.shape
        first_key = out.shape[1] * self._query_stride
        queries = self._rotate(self.qkv[:, : first_key : self._query_stride], norm=0)
        keys = self._rotate(self.qkv[:, first_key : first_key + kv_heads], norm=1)
        values = self.qkv[:, -kv_heads:]
        if self.norms_values:
            values = normalised(values, self.eps)
        if self.cache_scales is not None:
            key_scales, value_scales = self.cache_scales[:, :, None]
            queries.unflatten(1, (kv_heads, -1)).mul_(key_scales[:, None])
            keys /= key_scales
            values = values / value_scales
        out.copy_(queries)
        real = self.locations >= 0
        page = self.locations[real] // page_size
        offset = self.locations[real] % page_size
        self.cache[page, 0, offset] = saturated(keys[real], self.cache.dtype)
        self.cache[page, 1, offset] = saturated(values[real], self.cache.dtype)

    def _rotate(self, x: Tensor, norm: int) -> Tensor:
        if self.norm_weights is not None:
            x = rms_norm(x, self.norm_weights[norm], self.eps, zero_centred=self.zero_centred)
        return rotated(x.float(), self.rotations[self.positions], self.rotary_width)

    def reference_scratch(self) -> int:
        return 4 * 4 * self.qkv.numel()

    @property
    def suits_native(self) -> bool:
        return self.qkv.shape[2] <= native.WIDEST_HEAD

    def native(self, out: Tensor) -> None:
        tokens, heads, _ = out.shape
        _, _, page_size, kv_heads, head_dim = self.cache.shape
        native.call(
            "rope_and_cache",
            out=out,
            qkv=self.qkv,
            norm_weights=self.norm_weights,
            rotations=self.rotations,
            positions=self.positions,
            locations=self.locations,
            cache_scales=self.cache_scales,
            cache=self.cache,
            page_size=page_size,
            kv_heads=kv_heads,
            head_dim=head_dim,
            tokens=tokens,
            heads=heads,
            angles=self.rotations.shape[1] // 2,
            rotary_width=2 * self._half,
            gated=self.gated,
            keys_are_values=self.keys_are_values,
            norms_values=self.norms_values,
            zero_centred=self.zero_centred,
            eps=self.eps,
        )

    def triton(self, out: Tensor, launcher: Launcher) -> None:
        tokens, heads, head_dim = out.shape
        _, _, page_size, kv_heads, _ = self.cache.shape
        half = self._half
        angles = self.rotations.shape[1] // 2
        tile = {
            "BLOCK_HEADS": power_of_two(_PROGRAM_ELEMENTS // head_dim, most=8),
            "BLOCK_HALF": power_of_two(half),
            "BLOCK_REST": power_of_two(head_dim - 2 * half),
            "num_warps": 2,
        }
        launcher(
            Launch(
                _rope_and_cache,
                grid=lambda tile: (tokens, ceil_div(heads + 2 * kv_heads, tile["BLOCK_HEADS"])),
                args={
                    "queries": out,
                    "qkv": self.qkv,
                    "cache": as_bytes(self.cache),
                    "rotations": self.rotations,
                    "positions": self.positions,
                    "locations": self.locations,
                    "norm_weights": self.norm_weights,
                    "eps": float(self.eps),
                    **present(cache_scales=self.cache_scales),
                },
                constants={
                    "HEADS": heads,
                    "KV_HEADS": kv_heads,
                    "HEAD_DIM": head_dim,
                    "HALF": half,
                    "PAGE_SIZE": page_size,
                    **({"STILL_PAIRS": half - angles} if angles < half else {}),
                    **switches(
                        ZERO_CENTRED=self.zero_centred,
                        NORMS_VALUES=self.norms_values,
                        GATED=self.gated,
                        KEYS_ARE_VALUES=self.keys_are_values,
                    ),
                },
                tiles=[tile],
            )
        )


@triton.jit
def _rope_and_cache(
    queries: tl.tensor,
    qkv: tl.tensor,
    cache: tl.tensor,
    rotations: tl.tensor,
    positions: tl.tensor,
    locations: tl.tensor,
    norm_weights: tl.tensor,
    eps: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    BLOCK_REST: tl.constexpr,
    cache_scales: tl.tensor = None,
    STILL_PAIRS: tl.constexpr = 0,
    ZERO_CENTRED: tl.constexpr = False,
    NORMS_VALUES: tl.constexpr = False,
    GATED: tl.constexpr = False,
    KEYS_ARE_VALUES: tl.constexpr = False,
    launch_pdl: tl.constexpr = False,
) -> None:
    """A program takes some of one token's heads, be they queries, keys or values.

    A head has three pieces: the low and the high half of the part that turns, and the rest.
    """
    ANGLES: tl.constexpr = HALF - STILL_PAIRS
    GATES: tl.constexpr = HEADS if GATED else 0
    SOURCE_HEADS: tl.constexpr = HEADS + GATES + (KV_HEADS if KEYS_ARE_VALUES else 2 * KV_HEADS)
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    is_query = head < HEADS
    is_value = head >= HEADS + KV_HEADS
    dim = tl.arange(0, BLOCK_HALF)[None, :]
    rest_dim = 2 * HALF + tl.arange(0, BLOCK_REST)[None, :]
    in_half = (head < HEADS + 2 * KV_HEADS) & (dim < HALF)
    in_rest = (head < HEADS + 2 * KV_HEADS) & (rest_dim < HEAD_DIM)

    location = tl.load(locations + token).to(tl.int64)
    rotation = rotations + tl.load(positions + token).to(tl.int64) * 2 * ANGLES + dim
    cos = tl.load(rotation, mask=dim < ANGLES, other=1.0)
    sin = tl.load(rotation + ANGLES, mask=dim < ANGLES, other=0.0)
    if norm_weights is not None:
        own_weights = norm_weights + tl.where(is_query, 0, 1) * HEAD_DIM
        low_gain, high_gain, rest_gain = _load_pieces(own_weights, dim, rest_dim, in_half, in_rest, HALF)
        if ZERO_CENTRED:
            low_gain += 1
            high_gain += 1
            rest_gain += 1
    if cache_scales is not None:
        own_scale = tl.where(is_query, head // (HEADS // KV_HEADS), head - HEADS)
        cache_scale = tl.load(cache_scales + own_scale, mask=head < HEADS + 2 * KV_HEADS, other=1.0)
        factor = tl.where(is_query, cache_scale, 1 / cache_scale)
    wait_then_yield(launch_pdl)

    source_head = head
    if GATED:
        source_head += tl.minimum(head, GATES)
    if KEYS_ARE_VALUES:
        source_head -= tl.where(is_value, KV_HEADS, 0)
    source = qkv + (token * SOURCE_HEADS + source_head) * HEAD_DIM
    low, high, rest = _load_pieces(source, dim, rest_dim, in_half, in_rest, HALF)
    if norm_weights is not None:
        squares = tl.sum(low * low + high * high, axis=1) + tl.sum(rest * rest, axis=1)
        scale = tl.rsqrt(squares[:, None] / HEAD_DIM + eps)
        value_scale = scale if NORMS_VALUES else 1.0
        low *= tl.where(is_value, value_scale, scale * low_gain)
        high *= tl.where(is_value, value_scale, scale * high_gain)
        rest *= tl.where(is_value, value_scale, scale * rest_gain)
    turned_low = tl.where(is_value, low, low * cos - high * sin)
    turned_high = tl.where(is_value, high, high * cos + low * sin)
    if cache_scales is not None:
        turned_low *= factor
        turned_high *= factor
        rest *= factor

    row = key_row(location, PAGE_SIZE) + tl.where(is_value, PAGE_SIZE, 0)
    entry = cache + (row * KV_HEADS + (head - HEADS) % KV_HEADS) * HEAD_DIM
    query = queries + (token * HEADS + head) * HEAD_DIM
    is_cached = (head >= HEADS) & (location >= 0)
    _store_piece(query, is_query, entry, is_cached, dim=dim, inside=in_half, piece=turned_low)
    _store_piece(query, is_query, entry, is_cached, dim=HALF + dim, inside=in_half, piece=turned_high)
    _store_piece(query, is_query, entry, is_cached, dim=rest_dim, inside=in_rest, piece=rest)


@triton.jit
def _load_pieces(
    heads: tl.tensor, dim: tl.tensor, rest_dim: tl.tensor, in_half: tl.tensor, in_rest: tl.tensor, HALF: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    low = tl.load(heads + dim, mask=in_half, other=0.0)
    high = tl.load(heads + HALF + dim, mask=in_half, other=0.0)
    rest = tl.load(heads + rest_dim, mask=in_rest, other=0.0)
    return low.to(tl.float32), high.to(tl.float32), rest.to(tl.float32)


@triton.jit
def _store_piece(
    query: tl.tensor,
    is_query: tl.tensor,
    entry: tl.tensor,
    is_cached: tl.tensor,
    dim: tl.tensor,
    inside: tl.tensor,
    piece: tl.tensor,
) -> None:
    tl.store(query + dim, piece, mask=inside & is_query)
    tl.store(entry + dim, narrow(piece, entry.dtype.element_ty), mask=inside & is_cached)
