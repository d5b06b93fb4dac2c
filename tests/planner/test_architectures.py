"""Every kernel and format compiles and fits on every architecture, at published widths."""

from dataclasses import replace

import pytest
import torch

from snugllm.checkpoint.source import find_model
from snugllm.kernels.embedding import Embed
from snugllm.kernels.experts.fused import FusedExperts
from snugllm.kernels.experts.route import Routing
from snugllm.kernels.matmul.linear import Linear
from snugllm.kernels.matmul.per_head import PerHeadMatmul
from snugllm.kernels.streams.gated import GateStreams
from snugllm.model.families import read_model
from snugllm.planner.tiles import choose_tiles
from snugllm.planner.tracer import LaunchRecorder
from snugllm.spec.limits import Limits
from tests.support.gpus import EACH_ARCHITECTURE
from tests.support.matrices import BLOCK_KINDS, empty_matrix
from tests.support.published import FORMATS, save_config
from tests.support.real_sizes import save_real_size
from tests.support.tracing import launches_within

# For each architecture, the kernels that are most its own, or that other engines overflow on it.
SAMPLE = {
    "sm_80": ("GLM-4.7", "fp8-channel", "float8_e4m3fn", ["expert_gemm", "decode_attention", "rope_and_cache"]),
    "sm_86": ("Kimi-K2", "awq", "float8_e4m3fn", ["head_gemm", "absorbed_attention"]),
    "sm_89": ("GLM-4.7", "fp8-channel", "bfloat16", ["expert_gemm"]),
    "sm_90": ("Kimi-K2", "int4", "bfloat16", ["dense_gemm"]),
    "sm_100": ("Kimi-K2", "fp8-block", "bfloat16", ["expert_gemm", "expanded_attention"]),
    "sm_120": ("Kimi-K2", "int4-experts", "float8_e4m3fn", ["expanded_attention", "absorbed_attention"]),
    "gfx942": ("Kimi-K2", "fp8-block", "float8_e4m3fn", ["quantise_rows", "expert_gemm", "down_gemv"]),
    "gfx950": ("GLM-4.7", "fp8-channel", "float8_e4m3fn", ["quantise_rows", "decode_attention", "pick_token"]),
}

# Each has one launch of a codec in blocks too: its kind, its kernel and its tokens.
CODEC_SAMPLE = {
    "sm_80": ("nvfp4", "gate_up_gemv", 1),
    "sm_86": ("q6_k", "expert_gemm", 4096),
    "sm_89": ("iq4_xs", "embed_tokens", 1),
    "sm_90": ("q4_k", "expert_gemm", 32),
    "sm_100": ("mxfp8", "dense_gemm", 32),
    "sm_120": ("mxfp4", "expert_gemm", 32),
    "gfx942": ("iq2_xs", "decode_rows", 4096),
    "gfx950": ("mxfp4", "dense_gemm", 32),
}

PUBLISHED = [
    "gemma-4-26B-A4B",
    "gpt-oss-20b",
    "Qwen3.5-35B-A3B",
    "Qwen3-Next-80B-A3B",
    "DeepSeek-V3.2",
    "GLM-5.3-FP8",
    "Kimi-K3.1",
    "DeepSeek-V4-Flash",
    "GLM-5.3-Flash",
    "Qwen3.8-Flash-Next",
]

pytestmark = pytest.mark.parametrize("gpu", EACH_ARCHITECTURE, ids=lambda gpu: gpu.arch)


def launches_of(folder, gpu, model, weights, cache):
    spec = replace(read_model(find_model(str(save_config(folder, model, weights))).config(None)), cache_dtype=cache)
    limits = Limits(8192, 256, 8192, 8192)
    return launches_within(spec, limits, gpu).values()


def test_a_sample_of_launches_fits(tmp_path, gpu):
    """A kernel's last launch is of the largest steps."""
    model, weights, cache, kernels = SAMPLE[gpu.arch]
    last = {launch.name: launch for launch in launches_of(tmp_path, gpu, model, weights, cache)}
    planned, problems = choose_tiles({name: last[name] for name in kernels}, gpu, winners={})
    assert (list(planned), problems) == (kernels, [])
    assert ("quantise_rows" in last) == (weights.startswith("fp8") and gpu.arch not in ("sm_80", "sm_86"))


@pytest.mark.matrix
@pytest.mark.parametrize("weights", [name for name in FORMATS if name != "int4-experts"])
@pytest.mark.parametrize("model", ["GLM-4.7", "Kimi-K2"])
def test_every_kernel_fits_in_every_size_class(tmp_path, gpu, model, weights):
    """Of the dense products, which differ only in their matrix's sides, the first stands for all."""
    launches = {}
    for cache in ("bfloat16", "float8_e4m3fn"):
        for launch in launches_of(tmp_path, gpu, model, weights, cache):
            launches.setdefault(launch.size_label if launch.name == "dense_gemm" else launch.key, launch)
    planned, problems = choose_tiles(launches, gpu, winners={})
    assert problems == []
    assert max(launch.shared_memory for launch in planned.values()) <= gpu.shared_memory


@pytest.mark.matrix
@pytest.mark.parametrize("cache", ["bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize("model", PUBLISHED)
def test_every_kernel_of_a_published_model_fits(tmp_path, gpu, model, cache):
    """An fp8 cache changes only the launches that read or write it."""

    def launches(cache):
        spec = read_model(find_model(str(save_real_size(model, tmp_path))).config(None))
        return launches_within(replace(spec, cache_dtype=cache), Limits(8192, 64, 8192, 8192, snapshots=2), gpu)

    checked = {} if cache == "bfloat16" else launches("bfloat16")
    own = {}
    for key, launch in launches(cache).items():
        if key not in checked:
            own.setdefault(launch.size_label if launch.name == "dense_gemm" else key, launch)
    planned, problems = choose_tiles(own, gpu, winners={})
    assert problems == []
    assert max(launch.shared_memory for launch in planned.values()) <= gpu.shared_memory


def codec_launches(gpu, kind, token_counts):
    """Return the launches that read a matrix of this kind, in a layer of Qwen3-30B's size with latent attention."""
    recorder = LaunchRecorder(gpu, keep=True)
    with torch.device("meta"):
        dense = empty_matrix(kind, 5120, 2048)
        stacks = (empty_matrix(kind, 1536, 2048, (128,)), empty_matrix(kind, 2048, 768, (128,)))
        for tokens in token_counts:
            x = torch.empty(tokens, 2048, dtype=torch.bfloat16)
            routing = Routing(torch.empty(tokens, 8, dtype=torch.int32), torch.empty(tokens, 8))
            operations = [
                Embed(torch.empty(tokens, dtype=torch.int32), dense, x.dtype),
                Linear(x, dense),
                FusedExperts(x, routing, torch.empty(128, dtype=torch.int32), *stacks),
            ]
            if kind in ("mxfp4", "nvfp4", "mxfp8"):  # GGUF's latent projection is decoded as it loads.
                projection = empty_matrix(kind, 16 * 256, 512)
                operations.append(PerHeadMatmul(x.new_empty(tokens, 16, 192), projection, range(128), absorb=True))
            if tokens == 1:  # These two decode a tile with no loop around it.
                by_group = empty_matrix(kind, 2 * 40, 4096)
                operations.append(PerHeadMatmul(x.new_empty(1, 2, 4096), by_group, range(40), absorb=False))
                operations.append(GateStreams(x.new_empty(1, 4, 64), x.new_empty(1, 256), empty_matrix(kind, 256, 256)))
            for operation in operations:
                operation.triton(operation.output(), recorder)
    return {key: launch for key, launch in recorder.launches.items() if "LAYOUT" in launch.constants}


def test_a_sample_of_codecs_fits(gpu):
    kind, kernel, tokens = CODEC_SAMPLE[gpu.arch]
    last = {launch.name: launch for launch in codec_launches(gpu, kind, [tokens]).values()}
    planned, problems = choose_tiles({kernel: last[kernel]}, gpu, winners={})
    assert (list(planned), problems) == ([kernel], [])


@pytest.mark.matrix
@pytest.mark.parametrize("kind", BLOCK_KINDS)
def test_every_codec_fits_for_few_tokens_and_for_many(gpu, kind):
    planned, problems = choose_tiles(codec_launches(gpu, kind, [1, 32, 4096]), gpu, winners={})
    assert problems == []
    assert max(launch.shared_memory for launch in planned.values()) <= gpu.shared_memory
