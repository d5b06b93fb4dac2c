"""Each instruction set's kernels against the references, on awkward shapes."""

import copy
import ctypes
import mmap
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves

from snugllm.kernels import native
from snugllm.kernels.attention.prefill import Window
from snugllm.kernels.backend import NATIVE
from snugllm.kernels.codecs import CODECS
from snugllm.kernels.codecs.matrix import Layout, Matrix
from snugllm.kernels.embedding import Embed
from snugllm.kernels.fp8 import FP8, saturated
from snugllm.kernels.matmul.linear import Linear
from snugllm.kernels.native_arguments import CODEC_IDS
from snugllm.spec.errors import BadInputError, OffPlanError
from snugllm.spec.formats import WHOLE
from snugllm.spec.sizes import round_up
from tests.support import operations
from tests.support.matrices import BLOCK_KINDS, KINDS, matrix
from tests.support.operations import TOLERANCE, attention, embed, experts, linear, per_head, rope, route
from tests.support.parity import relative_error
from tests.support.recurrent import delta_rule

INT8_ACTIVATIONS = 2e-2
FLOAT_KINDS = {"plain", "fp8", "mxfp8"}
INTEGER_KINDS = [kind for kind in (*KINDS, *BLOCK_KINDS) if kind.partition("-")[0] not in FLOAT_KINDS]

DTYPES = pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
NATIVE_OPERATIONS = (
    "norm",
    "sandwich",
    "activation",
    "rope",
    "decode",
    "prefill",
    "delta",
    "route",
    "experts",
    "linear",
    "embed",
)
SHARED_CASES = [name for name in operations.CASES if name.partition("-")[0] in NATIVE_OPERATIONS]


@pytest.fixture(params=["amx", "vnni", "avx512", "avx2", "neon", "portable"])
def path(request):
    assert native.available()
    if request.param not in native.paths():
        pytest.skip(f"needs a processor with {request.param}")
    torch.manual_seed(0)
    native.use_path(request.param)
    native.set_threads(3)
    yield
    native.use_path(native.paths()[0])
    native.set_threads()


def assert_agrees(operation, tolerance):
    """Inputs are compared too, since some operations write to theirs."""
    assert NATIVE in operation.backends
    if quantises_activations(operation):
        tolerance = INT8_ACTIVATIONS
    twin = copy.deepcopy(operation)
    actual, expected = operation.output(), twin.output()
    if actual is not getattr(operation, "into", None):
        for tensor in tree_leaves(actual):
            tensor.fill_(torch.nan if tensor.is_floating_point() else -1)
    operation.native(actual)
    in_float32(twin).reference(expected)
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert_close(ours, theirs, tolerance)
    for ours, theirs in zip(tree_leaves(vars(operation)), tree_leaves(vars(twin)), strict=True):
        if isinstance(ours, torch.Tensor):
            assert_close(ours.float().nan_to_num(), theirs.float().nan_to_num(), tolerance)


def quantises_activations(operation):
    kinds = {value.layout.kind for value in vars(operation).values() if isinstance(value, Matrix)}
    return bool(kinds - FLOAT_KINDS) and not isinstance(operation, Embed) and operation.x.dtype != torch.float32


def in_float32(operation):
    """With a few tokens, the reference multiplies plain weights in their own type."""
    fields = vars(operation).items()
    plain = {name: value for name, value in fields if isinstance(value, Matrix) and value.scales is None}
    return replace(operation, **{name: Matrix.plain(matrix.values.float()) for name, matrix in plain.items()})


def assert_close(ours, theirs, tolerance):
    if not torch.equal(ours, theirs):
        assert ours.is_floating_point()
        assert relative_error(ours, theirs) < tolerance
        assert (ours - theirs).abs().max() < 4 * tolerance * theirs.abs().max()


@pytest.mark.parametrize("case", SHARED_CASES)
def test_the_cases_that_triton_takes(path, case):
    for dtype, tolerance in TOLERANCE.items():
        assert_agrees(operations.CASES[case](dtype), tolerance)


@DTYPES
@pytest.mark.parametrize("kind", KINDS)
def test_products_of_every_size_class(path, kind, dtype):
    # Streamed in one pass and in several; tiled with 1 to 4 tiles; several batches; several waves.
    shapes = [(tokens, 77, 547) for tokens in (1, 2, 3, 4, 7, 9, 17, 33, 50)] + [(200, 130, 70), (800, 9, 33)]
    # Less than a vector; whole vectors; more columns than one table of scales serves; the tallest blocks.
    shapes += [(1, 1, 1), (20, 3, 5), (1, 64, 512), (16, 64, 1024), (2, 19, 8300), (1, 4700, 40), (12, 800, 40)]
    for shape in shapes:
        assert_agrees(linear(dtype, *shape, kind), TOLERANCE[dtype])


@DTYPES
@pytest.mark.parametrize("kind", KINDS)
def test_experts_with_few_tokens_and_many(path, kind, dtype):
    make = partial(experts, dtype, kind=kind)
    assert_agrees(make(tokens=1, count=9, top_k=8, hidden=261, width=139, slots=6), TOLERANCE[dtype])
    assert_agrees(make(tokens=260, count=9, top_k=3, hidden=67, width=141, slots=8, shared=True), TOLERANCE[dtype])


@DTYPES
@pytest.mark.parametrize("kind", [kind for kind in (*KINDS, *BLOCK_KINDS) if kind not in INTEGER_KINDS])
@pytest.mark.parametrize("absorb", [True, False])
def test_each_head_takes_its_own_rows(path, kind, dtype, absorb):
    shortest = BLOCK_KINDS.get(kind, 7)
    for tokens, rows, rank in [(1, range(30, 70), 160), (19, range(3), 1056), (2, range(5, 26), shortest)]:
        assert_agrees(per_head(dtype, tokens, kind, absorb, heads=3, rows=rows, rank=rank), TOLERANCE[dtype])


def test_every_codec_has_a_decoder():
    assert set(CODEC_IDS) == set(CODECS)


@pytest.mark.parametrize("kind", BLOCK_KINDS)
def test_kinds_in_blocks(path, kind):
    columns = partial(round_up, unit=BLOCK_KINDS[kind])
    # Less than a strip; whole strips, with a short last span; several panels; several tiles; several batches.
    shapes = [
        (2, 3, 1),
        (1, 64, 290),
        (1, 37, 1030),
        (3, 37, 580),
        (15, 48, 1030),
        (35, 33, 70),
        (70, 70, 580),
        (200, 17, 40),
    ]
    for dtype in (torch.float32, torch.bfloat16):
        for tokens, rows, least_columns in shapes:
            assert_agrees(linear(dtype, tokens, rows, columns(least_columns), kind), TOLERANCE[dtype])
        layer = experts(dtype, tokens=14, count=3, top_k=2, hidden=columns(70), width=columns(40), kind=kind)
        assert_agrees(layer, TOLERANCE[dtype])
        assert_agrees(embed(dtype, tokens=20, rows=37, columns=columns(580), kind=kind), TOLERANCE[dtype])


def before_a_gap(tensor):
    """Return a copy that ends where readable memory does."""
    size = round_up(tensor.nbytes, mmap.PAGESIZE)
    pages = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.data_ptr() + size), mmap.PAGESIZE, 0) == 0
    return pages[size - tensor.nbytes : size].view(tensor.dtype).view_as(tensor).copy_(tensor)


@pytest.mark.parametrize("kind", [*INTEGER_KINDS, "mxfp8"])
def test_nothing_is_read_past_a_matrix(path, kind):
    """Such a read would crash the process."""
    unit = BLOCK_KINDS.get(kind, 5)
    for rows, columns in [(32, unit), (19, 3 * unit), (32, 512)]:
        weights = matrix(kind, torch.bfloat16, rows, columns)
        guarded = Matrix(weights.layout, *map(before_a_gap, weights.parts))
        for tokens in (1, 30, 60):
            x = torch.randn(tokens, columns, dtype=torch.bfloat16)
            Linear(x, guarded).native(out := x.new_empty(tokens, rows))
            assert_close(out, x.float() @ weights.decoded().T, INT8_ACTIVATIONS)


@pytest.mark.parametrize("kinds", [("q4_k", "q8_0"), ("plain", "q6_k"), ("mxfp4", "fp8-block")], ids="-".join)
@pytest.mark.parametrize("tokens", [1, 40])
def test_an_experts_matrices_may_differ_in_kind(path, kinds, tokens):
    operation = experts(torch.bfloat16, tokens, count=3, top_k=2, hidden=256, width=256, kind=kinds[0])
    operation.down = matrix(kinds[1], torch.bfloat16, 256, 256, stack=operation.down.values.shape[:1])
    assert_agrees(operation, INT8_ACTIVATIONS)


@pytest.mark.parametrize("kind", INTEGER_KINDS)
def test_inputs_that_fit_a_byte_are_multiplied_exactly(path, kind):
    """Some tokens have the largest input everywhere, with the signs of a row's weights, which could overflow a sum."""
    weights = matrix(kind, torch.float16, 40, 512)
    decoded = weights.decoded()
    x = torch.randint(-127, 128, (50, 512)).float()
    x[:, ::32] = 127
    x[:4] = 127 * decoded[:4].sign()
    x[4] = 127
    for tokens in (1, 5, 50):
        operation = Linear(x[:tokens].half(), weights, into=torch.empty(tokens, 40))
        operation.native(out := operation.output())
        assert_close(out, x[:tokens] @ decoded.T, TOLERANCE[torch.float32])


@pytest.mark.parametrize("kind", ["int4", "q8_0", "q6_k"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_an_input_that_is_not_finite_spoils_its_token_and_no_other(path, kind, bad):
    for tokens in (1, 3, 30, 60):
        operation = linear(torch.bfloat16, tokens, rows=40, columns=256, kind=kind)
        operation.x[-1, 77] = bad
        operation.native(out := operation.output())
        assert not out[-1].isfinite().any()
        assert out[:-1].isfinite().all()


@pytest.mark.parametrize("size", [0, 1e-38, 1e-30, 1e30])
def test_inputs_of_any_size_are_quantised(path, size):
    operation = linear(torch.bfloat16, 2, rows=40, columns=256, kind="q4_k", bias=False)
    operation.x *= size
    operation.native(out := operation.output())
    expected = operation.x.double() @ operation.matrix.decoded().double().T
    assert (out - expected).abs().max() <= max(INT8_ACTIVATIONS * expected.abs().max(), 1e-36)


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("shared_type", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("into", ["shared", torch.bfloat16, torch.float32], ids=str)
def test_experts_add_to_and_write_either_type(path, tokens, shared_type, into):
    operation = experts(torch.bfloat16, tokens, count=4, top_k=2, hidden=70, width=21)
    operation.shared = torch.randn(tokens, 70, dtype=shared_type)
    operation.into = operation.shared if into == "shared" else torch.zeros(tokens, 70, dtype=into)
    assert_agrees(operation, TOLERANCE[torch.bfloat16])


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_float32_result_is_not_rounded(path, tokens):
    operation = linear(torch.bfloat16, tokens, rows=70, columns=300, kind="plain", bias=False)
    assert_agrees(replace(operation, into=torch.zeros(tokens, 70)), TOLERANCE[torch.float32])


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_every_fp8_code_is_decoded_exactly(path, dtype, tokens):
    codes = torch.tensor([code for code in range(256) if code & 0x7F != 0x7F], dtype=torch.uint8).view(FP8)
    matrix = Matrix(Layout("fp8", len(codes), 1, WHOLE), codes[:, None], torch.ones(1, 1))
    operation = Linear(torch.ones(tokens, 1, dtype=dtype), matrix)
    operation.native(out := operation.output())
    assert torch.equal(out.float(), codes.float().expand_as(out))


@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, torch.float16, FP8], ids=str)
def test_rounding_is_torchs_at_every_size(path, cache_dtype):
    operation = rope(torch.float32, heads=1, kv_heads=8, head_dim=1024, qk_norm=False, cache_dtype=cache_dtype)
    values = operation.qkv[1, -8:]  # They go to the cache's first entry unchanged.
    values.copy_(torch.randint(-4096, 4096, values.shape) * 2.0 ** torch.randint(-38, 8, values.shape))
    operation.native(operation.output())
    assert torch.equal(operation.cache[0, 1, 0].float(), saturated(values, cache_dtype).float())


@pytest.mark.parametrize("size", [16, 48])
@pytest.mark.parametrize("cached", [0, 5, 70])
def test_prefill_in_a_window(path, size, cached):
    operation = attention(torch.float32, heads=3, kv_heads=1, head_dim=20, spans=[(cached, 90), (0, 2)])
    operation.cache.normal_()
    operation.table.pages.zero_()  # A ring is consecutive pages.
    operation.window = Window(size, torch.randn_like(operation.cache))
    assert_agrees(operation, TOLERANCE[torch.float32])


@pytest.mark.parametrize("by_channel", [False, True])
@pytest.mark.parametrize(("key_dim", "value_dim", "taps"), [(128, 128, 4), (256, 250, 16), (3, 1, 1)])
def test_the_delta_rule_at_real_widths_and_at_its_limits(path, key_dim, value_dim, taps, by_channel):
    spans = [(40, 1), (0, 35, 16), (7, 20, 24)]
    sizes = {"key_dim": key_dim, "value_dim": value_dim, "taps": taps}
    operation = delta_rule(torch.float32, spans, by_channel=by_channel, **sizes)
    assert_agrees(replace(operation, betas=operation.betas.contiguous()), TOLERANCE[torch.float32])


def test_routing_gives_distinct_experts_even_for_nan():
    operation = route(None, tokens=2, experts=12, top_k=4, renormalise=True, scoring="sigmoid", groups=3, top_groups=2)
    operation.logits.fill_(torch.nan)
    operation.visible.fill_(1)
    operation.native(out := operation.output())
    for chosen in out.experts.tolist():
        assert len(set(chosen) & set(range(12))) == 4


@pytest.mark.parametrize("case", ["linear-int4", "experts-ragged"])
def test_too_little_scratch_is_refused(case):
    operation = operations.CASES[case](torch.float32)
    operation.native_scratch = lambda: 100
    with pytest.raises(OffPlanError, match="scratch"):
        operation.native(operation.output())


def test_bad_settings_are_refused():
    with pytest.raises(BadInputError, match="portable"):
        native.use_path("sve")
    with pytest.raises(BadInputError, match="at least 1"):
        native.set_threads(0)
