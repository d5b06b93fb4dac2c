"""These are the structures of csrc/arguments.h, field for field, and the conversions that fill them."""

import ctypes
import struct
from collections.abc import Callable, Mapping
from ctypes import c_double, c_int64, c_void_p
from functools import cache
from typing import Any, TypeAlias

import torch
from torch import Tensor

from snugllm.kernels.codecs import CODECS
from snugllm.kernels.codecs.grids import GridCodec
from snugllm.kernels.codecs.matrix import Matrix
from snugllm.spec.activation import Activation

_Conversion: TypeAlias = Callable[[Any], tuple[float, ...]]
"""A conversion turns an argument into the words of its field."""

_TYPE_IDS = {
    torch.float32: 0,
    torch.bfloat16: 1,
    torch.float16: 2,
    torch.float8_e4m3fn: 3,
    torch.uint8: 4,
    torch.int32: 5,
    torch.int8: 6,
    torch.int16: 7,
}
_KINDS = (
    *("plain", "fp8", "int4", "mxfp8", "mxfp4", "nvfp4"),
    *("q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs"),
    *("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"),
)
CODEC_IDS = {kind: index for index, kind in enumerate(_KINDS)}
"""The library decodes these kinds, and knows each by its number."""

_ACTIVATION_IDS = {"silu": 0, "gelu_tanh": 1, "clamped_swiglu": 2, "situ": 3, "clamped_silu": 4}


class _NativeActivation(ctypes.Structure):
    """A field of this type is filled from an `Activation`."""

    _fields_ = (("function", c_int64), ("slope", c_double), ("limit", c_double), ("up_limit", c_double))


class _Array(ctypes.Structure):
    """A field of this type is filled from a contiguous tensor, or from None."""

    _fields_ = (("data", c_void_p), ("type", c_int64))


class _View(ctypes.Structure):
    """A field of this type is filled from a view whose first two dimensions may have any strides."""

    _fields_ = (("first", _Array), ("token_stride", c_int64), ("head_stride", c_int64))


class _Scratch(ctypes.Structure):
    """A field of this type is filled from a tensor, whose bytes the operation may overwrite."""

    _fields_ = (("data", c_void_p), ("size", c_int64))


class _NativeMatrix(ctypes.Structure):
    """A field of this type is filled from a `Matrix` whose kind is in `CODEC_IDS`."""

    _fields_ = (
        ("codec", c_int64),
        ("values", _Array),
        ("scales", _Array),
        ("extras", _Array),
        ("rows", c_int64),
        ("columns", c_int64),
        ("scale_rows", c_int64),
        ("group", c_int64),
        ("pitch", c_int64),
        ("scales_size", c_int64),
        ("extras_size", c_int64),
    )


def _structure(name: str, /, **fields: type) -> type[ctypes.Structure]:
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


_CACHE = {"cache": _Array, "page_size": c_int64, "kv_heads": c_int64, "head_dim": c_int64}
"""These fields, in this order, are a `Cache`."""

STRUCTURES = {
    "linear": _structure(
        "Linear",
        out=_Array,
        x=_Array,
        bias=_Array,
        matrix=_NativeMatrix,
        tokens=c_int64,
        scratch=_Scratch,
    ),
    "fused_experts": _structure(
        "FusedExperts",
        out=_Array,
        x=_Array,
        shared=_Array,
        experts=_Array,
        slot_of=_Array,
        guesses=_Array,
        weights=_Array,
        gate_up=_NativeMatrix,
        down=_NativeMatrix,
        gate_up_bias=_Array,
        down_bias=_Array,
        tokens=c_int64,
        top_k=c_int64,
        activation=_NativeActivation,
        scratch=_Scratch,
    ),
    "gated_activation": _structure(
        "GatedActivation",
        out=_Array,
        gate_up=_Array,
        weights=_Array,
        tokens=c_int64,
        width=c_int64,
        weights_per_token=c_int64,
        activation=_NativeActivation,
    ),
    "add_rms_norm": _structure(
        "AddRmsNorm",
        out=_Array,
        x=_Array,
        residual=_Array,
        weight=_Array,
        tokens=c_int64,
        width=c_int64,
        zero_centred=c_int64,
        eps=c_double,
        scale=c_double,
    ),
    "sandwich_norm": _structure(
        "SandwichNorm",
        out=_Array,
        for_experts=_Array,
        for_router=_Array,
        x=_Array,
        from_experts=_Array,
        residual=_Array,
        branch_weights=_Array,
        post_weight=_Array,
        layer_scalar=_Array,
        next_weights=_Array,
        tokens=c_int64,
        width=c_int64,
        eps=c_double,
    ),
    "rope_and_cache": _structure(
        "RopeAndCache",
        out=_Array,
        qkv=_Array,
        norm_weights=_Array,
        rotations=_Array,
        positions=_Array,
        locations=_Array,
        cache_scales=_Array,
        **_CACHE,
        tokens=c_int64,
        heads=c_int64,
        angles=c_int64,
        rotary_width=c_int64,
        gated=c_int64,
        keys_are_values=c_int64,
        norms_values=c_int64,
        zero_centred=c_int64,
        eps=c_double,
    ),
    "decode_attention": _structure(
        "DecodeAttention",
        out=_Array,
        queries=_Array,
        gates=_Array,
        sinks=_Array,
        lengths=_Array,
        page_starts=_Array,
        pages=_Array,
        **_CACHE,
        spans=c_int64,
        heads=c_int64,
        gates_pitch=c_int64,
        scale=c_double,
    ),
    "prefill_attention": _structure(
        "PrefillAttention",
        out=_Array,
        queries=_Array,
        step_cache=_Array,
        sinks=_Array,
        spans=_Array,
        query_starts=_Array,
        lengths=_Array,
        page_starts=_Array,
        pages=_Array,
        **_CACHE,
        heads=c_int64,
        window=c_int64,
        scale=c_double,
    ),
    "delta_rule": _structure(
        "DeltaRule",
        out=_Array,
        queries=_View,
        query_taps=_Array,
        query_rings=_Array,
        saved_query_rings=_Array,
        keys=_View,
        key_taps=_Array,
        key_rings=_Array,
        saved_key_rings=_Array,
        values=_View,
        value_taps=_Array,
        value_rings=_Array,
        saved_value_rings=_Array,
        betas=_View,
        decays=_View,
        gates=_View,
        decay_bias=_Array,
        log_rates=_Array,
        states=_Array,
        saved_states=_Array,
        gain=_Array,
        query_starts=_Array,
        lengths=_Array,
        slots=_Array,
        snapshot_rows=_Array,
        snapshot_lengths=_Array,
        prefill_spans=_Array,
        accepted_lengths=_Array,
        keeps_states=c_int64,
        key_heads=c_int64,
        members=c_int64,
        key_width=c_int64,
        value_width=c_int64,
        decay_width=c_int64,
        taps=c_int64,
        interleaved=c_int64,
        sigmoid_gates=c_int64,
        eps=c_double,
        least_log_decay=c_double,
    ),
    "embed": _structure(
        "Embed",
        out=_Array,
        rows=_Array,
        table=_NativeMatrix,
        tokens=c_int64,
    ),
    "per_head_matmul": _structure(
        "PerHeadMatmul",
        out=_Array,
        x=_Array,
        matrix=_NativeMatrix,
        tokens=c_int64,
        heads=c_int64,
        x_width=c_int64,
        first_row=c_int64,
        rows=c_int64,
        absorb=c_int64,
    ),
    "route": _structure(
        "Route",
        chosen=_Array,
        visible=_Array,
        experts_by_token=_Array,
        token_ids=_Array,
        weights=_Array,
        logits=_Array,
        bias=_Array,
        logit_bias=_Array,
        expert_scales=_Array,
        tokens=c_int64,
        experts=c_int64,
        gate_columns=c_int64,
        top_k=c_int64,
        groups=c_int64,
        top_groups=c_int64,
        scoring=c_int64,
        renormalise=c_int64,
        scale=c_double,
        scratch=_Scratch,
    ),
}
"""Each of the library's operations takes one structure, which is listed under the operation's name."""


def pack(operation: str, arguments: Mapping[str, Any]) -> bytes:
    """Return an operation's structure, given each of its fields by name. It has only the addresses of the tensors.

    A decode step makes hundreds of calls, and `struct` writes these bytes in half the time that ctypes would take.
    """
    conversions, packer = _recipe(operation)
    if arguments.keys() != conversions.keys():
        raise TypeError(f"The native {operation} takes {', '.join(conversions)}, and got {', '.join(arguments)}")
    words: list[float] = []
    for name, convert in conversions.items():
        if convert:
            words += convert(arguments[name])
        else:
            words.append(arguments[name])
    return packer.pack(*words)


@cache
def _recipe(operation: str) -> tuple[dict[str, _Conversion | None], struct.Struct]:
    """Return each field's conversion, which is None for a number, and what packs the words that they give."""
    by_type: dict[type, _Conversion] = {
        _NativeActivation: _activation,
        _Array: _array,
        _View: _view,
        _Scratch: _scratch,
        _NativeMatrix: _matrix,
    }
    structure = STRUCTURES[operation]
    conversions = {field[0]: by_type.get(field[1]) for field in structure._fields_}
    return conversions, struct.Struct(_format(structure))


def _format(declared: Any) -> str:
    """Spell a ctypes type as `struct` does."""
    if issubclass(declared, ctypes.Structure):
        return "".join(_format(field[1]) for field in declared._fields_)
    return str(declared._type_)


def _activation(activation: Activation) -> tuple[float, ...]:
    return _ACTIVATION_IDS[activation.function], activation.slope, activation.limit, activation.up_limit


def _array(tensor: Tensor | None) -> tuple[int, ...]:
    if tensor is None:
        return 0, 0
    assert tensor.is_cpu
    assert tensor.is_contiguous()
    return tensor.data_ptr(), _TYPE_IDS[tensor.dtype]


def _view(view: Tensor) -> tuple[int, ...]:
    assert view.is_cpu
    assert view[0, 0].is_contiguous()
    return view.data_ptr(), _TYPE_IDS[view.dtype], view.stride(0), view.stride(1)


def _scratch(tensor: Tensor) -> tuple[int, ...]:
    assert tensor.is_cpu
    return tensor.data_ptr(), tensor.nbytes


def _matrix(matrix: Matrix) -> tuple[int, ...]:
    layout = matrix.layout
    codebook = _codebook(layout.kind)
    return (
        CODEC_IDS[layout.kind],
        *_array(matrix.values),
        *_array(matrix.scales),
        *_array(matrix.extras if codebook is None else codebook),
        layout.rows,
        layout.columns,
        layout.scale_rows,
        layout.group,
        layout.pitch,
        layout.scales_size,
        layout.extras_size if codebook is None else 0,
    )


@cache
def _codebook(kind: str) -> Tensor | None:
    """Return a grid type's codebook with a nibble for each weight. All its matrices share this copy, of up to 8 KiB."""
    codec = CODECS[kind]
    if not isinstance(codec, GridCodec):
        return None
    places = torch.arange(codec.ranks.shape[1], device="cpu")
    return (codec.ranks << 4 * places).sum(dim=1, dtype=torch.int32)
