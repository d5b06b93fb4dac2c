"""Find two crashes that SGLang's users reported, without their GPUs and without running SGLang.

    python examples/sglang_crashes.py

This installs SGLang 0.5.6's wheel, without its dependencies, into a temporary folder. It then calls two of its
launch functions on meta tensors, with mocks for the rest of the package.
"""

import importlib.util
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock, patch

import torch
import triton.language as tl

from snugllm import fit

FP8 = torch.float8_e4m3fn


def meta(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def load(path: Path, capability: tuple[int, int]) -> ModuleType:
    """One file of SGLang, which believes that it is on a CUDA GPU of this capability."""
    rest = MagicMock()  # A mock is truthy, so what the file branches on needs real answers.
    for question in (rest.is_hip, rest.is_cpu, rest.cpu_has_amx_support, rest.get_bool_env_var):
        question.return_value = False
    rest.get_global_server_args().enable_deterministic_inference = False
    rest.scaled_fp8_quant = lambda x, *_, **__: (x.to(FP8), meta(len(x), 1, dtype=torch.float32))
    imported = re.findall(r"^from (sglang\S*) import", path.read_text(encoding="utf-8"), re.MULTILINE)

    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec
    assert spec.loader
    module = importlib.util.module_from_spec(spec)
    with (
        patch.dict(sys.modules, dict.fromkeys(imported, rest)),
        patch("torch.cuda.get_device_capability", return_value=capability),
    ):
        spec.loader.exec_module(module)
    return module


def fused_moe(layers: Path) -> None:
    """GLM-4.7-FP8's first expert product for one token, with all the experts in host memory."""
    kernels, tiles = (
        load(layers / f"moe/fused_moe_triton/fused_moe_triton_{n}.py", (8, 9)) for n in ("kernels", "config")
    )
    experts, hidden, width, top_k = 0, 5120, 1536, 8
    tile = tiles.get_default_config(1, experts, width, hidden, top_k, "fp8_w8a8", False)
    kernels.invoke_fused_moe_kernel(
        A=meta(1, hidden),
        B=meta(experts, 2 * width, hidden, dtype=FP8),
        bias=None,
        C=meta(top_k, 2 * width),
        A_scale=None,
        B_scale=meta(experts, 2 * width, 1, dtype=torch.float32),
        B_zp=None,
        topk_weights=meta(1, top_k, dtype=torch.float32),
        topk_ids=meta(1, top_k, dtype=torch.int32),
        sorted_token_ids=meta(top_k + tile["BLOCK_SIZE_M"] - 1, dtype=torch.int32),
        expert_ids=meta(2, dtype=torch.int32),
        num_tokens_post_padded=meta(1, dtype=torch.int32),
        mul_routed_weight=False,
        top_k=top_k,
        config=tile,
        compute_type=tl.bfloat16,
        use_fp8_w8a8=True,
        use_int8_w8a8=False,
        use_int8_w8a16=False,
        use_int4_w4a16=False,
        per_channel_quant=True,
    )


def latent_extend(layers: Path) -> None:
    """Kimi-K2's attention on one of eight ranks, for one new token on 2,212 cached ones."""
    attention = load(layers / "attention/triton_ops/extend_attention.py", (12, 0))
    heads, entry, rank, cached = 8, 576, 512, 2212
    cache, offsets = meta(cached + 1, 1, entry), meta(2, dtype=torch.int32)
    new = (meta(1, heads, entry), meta(1, 1, entry), meta(1, 1, rank), meta(1, heads, rank))
    places = (offsets, offsets, meta(cached, dtype=torch.int64))
    attention.extend_attention_fwd(*new, cache, cache[..., :rank], *places, None, True, None, 1)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        install = ["install", "--quiet", "--no-deps", "--no-compile", "--only-binary=:all:", "--target", folder]
        subprocess.run([sys.executable, "-m", "pip", *install, "sglang==0.5.6"], check=True)
        for gpu, launch_code in (("rtx-4080", fused_moe), ("rtx-pro-6000", latent_extend)):
            with fit.record(gpu) as launches:
                launch_code(Path(folder, "sglang/srt/layers"))
            for launch in launches:
                print(f"{launch.kernel} on {gpu} {launch.refusal or 'fits'}")


if __name__ == "__main__":
    main()
