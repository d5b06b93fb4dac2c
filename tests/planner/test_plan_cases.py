"""These deployments are planned at their real size. Most are ones that other engines' users reported to fail."""

import json
import shlex
from dataclasses import dataclass, field

import pytest

from snugllm import fit
from snugllm.cli.app import app
from snugllm.spec.sizes import GIB
from tests.support.real_sizes import save_real_size


@dataclass(frozen=True)
class Deployment:
    model: str
    flags: str
    gib: dict = field(default_factory=dict)  # the least and the most for some lines of the ledgers
    has_triton: bool = True


KTRANSFORMERS_LINE = (
    "python3 -m sglang.launch_server --host 127.0.0.1 --port 6399 --model /models/GLM-4.7-FP8/"
    " --kt-weight-path /models/GLM-4.7-FP8/ --kt-cpuinfer 40 --kt-threadpool-count 1 --kt-num-gpu-experts 0"
    " --kt-method FP8 --kt-gpu-prefill-token-threshold 100 --attention-backend flashinfer --trust-remote-code"
    " --mem-fraction-static 0.98 --chunked-prefill-size 8192 --max-running-requests 1 --max-total-tokens 8000"
    " --served-model-name glm-4.7 --tool-call-parser glm47 --reasoning-parser glm45 --disable-shared-experts-fusion"
)
LARGE = "--max-model-len 32768 --host-memory 512GiB"

FITTING = {
    # SGLang logged 17.44 GiB of weights and 2.80 GiB of KV cache, and then overflowed shared memory:
    # https://github.com/kvcache-ai/ktransformers/issues/1793
    "glm47-on-one-4080": Deployment(
        model="GLM-4.7-FP8",
        flags=f"--gpu rtx-4080 --gpu-memory 32760MiB --host-memory 384GiB --from-command '{KTRANSFORMERS_LINE}'",
        gib={"device.weights": (15.5, 18.0), "device.kv_cache": (2.8, 2.9), "host.experts": (312.8, 316)},
    ),
    # The launches include one new token on a cached prefix: https://github.com/sgl-project/sglang/issues/14322
    "kimi-k2-on-8-rtx-pro-6000": Deployment(
        model="Kimi-K2-int4", flags=f"--gpu rtx-pro-6000 --tp 8 {LARGE}", gib={"device.weights": (66, 76)}
    ),
    "kimi-nvfp4-on-8-rtx-pro-6000": Deployment(
        model="Kimi-K2.6-NVFP4", flags=f"--gpu rtx-pro-6000 --tp 8 {LARGE}", gib={"device.weights": (64, 82)}
    ),
    # A rank has 12 heads of latent attention: https://github.com/vllm-project/vllm/pull/51403
    "kimi-k3-on-8-mi355x": Deployment(
        model="Kimi-K3",
        flags="--gpu mi355x --host-memory 2TiB --tp 8 --kv-cache-dtype fp8",
        gib={"device.weights": (175, 215)},
    ),
    "kimi-k3-on-one-h200": Deployment(model="Kimi-K3", flags="--gpu h200 --host-memory 2TiB"),
    "glm53-on-8-h200": Deployment(
        model="GLM-5.3-FP8", flags="--gpu h200 --host-memory 512GiB --tp 8", gib={"device.weights": (84, 100)}
    ),
    "deepseek-prefill-node": Deployment(
        model="DeepSeek-V3", flags=f"--gpu h200 --tp 8 --role prefill --max-num-seqs 64 {LARGE}"
    ),
    # Both decode nodes are from https://github.com/vllm-project/vllm-ascend/pull/2910
    "deepseek-decode-node": Deployment(
        model="DeepSeek-V3", flags=f"--gpu h200 --tp 8 --role decode --max-num-seqs 64 {LARGE}"
    ),
    "decode-node-on-ascend": Deployment(
        model="DeepSeek-V2-Lite", flags=f"--gpu ascend-910b --role decode {LARGE}", has_triton=False
    ),
    # https://github.com/vllm-project/vllm/issues/17569
    "fp8-blocks-cut-by-tp8": Deployment(
        model="Qwen3-235B-A22B-FP8", flags=f"--gpu h100 --tp 8 {LARGE}", gib={"device.weights": (27, 40)}
    ),
    # https://github.com/sgl-project/sglang/issues/5871
    "fp8-on-ampere": Deployment(
        model="Qwen3-30B-A3B-FP8",
        flags="--gpu a10 --tp 2 --max-model-len 8192 --host-memory 512GiB",
        gib={"device.weights": (13.5, 16.5)},
    ),
    # vLLM 0.33's kernel needs 102,400 bytes of shared memory here: https://github.com/vllm-project/vllm/issues/46721
    "mla-fp8-kv-on-sm120": Deployment(model="GLM-4.7-Flash", flags=f"--gpu rtx-pro-6000 --kv-cache-dtype fp8 {LARGE}"),
    "qwen35-on-a-4090": Deployment(model="Qwen3.5-35B-A3B", flags="--gpu rtx-4090 --host-memory 128GiB"),
    "qwen36-nvfp4-on-a-3090": Deployment(model="Qwen3.6-35B-A3B-NVFP4", flags="--gpu rtx-3090 --host-memory 64GiB"),
    "gpt-oss-120b-on-one-h100": Deployment(
        model="gpt-oss-120b", flags="--gpu h100 --host-memory 128GiB", gib={"device.weights": (58, 66)}
    ),
    "gpt-oss-20b-on-a-4080": Deployment(model="gpt-oss-20b", flags="--gpu rtx-4080 --host-memory 64GiB"),
    "gemma4-heads-of-512-on-sm120": Deployment(model="gemma-4-26B-A4B", flags="--gpu rtx-5090 --host-memory 64GiB"),
    "deepseek-v4-flash-on-a-5090": Deployment(
        model="DeepSeek-V4-Flash", flags="--gpu rtx-5090 --host-memory 256GiB", gib={"host.experts": (115, 138)}
    ),
    "flash-next-on-a-5090": Deployment(
        model="Qwen3.8-Flash-Next", flags="--gpu rtx-5090 --host-memory 512GiB", gib={"host.ngram_table": (95.3, 95.4)}
    ),
    "offload-chosen-unasked": Deployment(
        model="Qwen3-30B-A3B", flags="--gpu rtx-4090 --host-memory 128GiB", gib={"host.experts": (30, 56)}
    ),
}
SHORT_OF_RAM = {
    "glm47": Deployment(model="GLM-4.7-FP8", flags="--gpu rtx-4080 --gpu-memory 32760MiB --host-memory 256GiB"),
    "deepseek": Deployment(model="DeepSeek-V3", flags="--gpu rtx-4090 --host-memory 64GiB"),
}


@pytest.fixture
def plan(tmp_path, capsys):
    def run(deployment):
        folder = save_real_size(deployment.model, tmp_path)
        status = app(["plan", str(folder), *shlex.split(deployment.flags), "--json"], standalone_mode=False)
        made = json.loads(capsys.readouterr().out)
        assert status == (0 if made["fits"] else 1)
        assert made["fits"] == all(sum(each["items"].values()) <= each["capacity"] for each in made["memory"].values())
        return made

    return run


@pytest.fixture
def uncompiled(monkeypatch):
    """Every tile is taken to fit, since memory does not depend on the compiler."""
    monkeypatch.setattr(fit, "measure", lambda *_: fit.Footprint(shared_memory=0, spills=0, refusal=None))


@pytest.mark.parametrize("name", FITTING)
def test_its_memory_fits(plan, uncompiled, name):
    made = plan(FITTING[name])
    assert made["fits"]
    for path, (least, most) in FITTING[name].gib.items():
        ledger, line = path.split(".")
        assert least <= made["memory"][ledger]["items"][line] / GIB <= most


@pytest.mark.matrix
@pytest.mark.parametrize("name", FITTING)
def test_its_kernels_fit(plan, name):
    made = plan(FITTING[name])
    assert made["fits"]
    assert made["kernels_checked"] == bool(made["launches"]) == FITTING[name].has_triton
    assert all((launch["shared_memory"] or 0) <= made["gpu"]["shared_memory"] for launch in made["launches"])


@pytest.mark.parametrize("name", SHORT_OF_RAM)
def test_too_little_ram_is_named_and_nothing_is_compiled(plan, name):
    made = plan(SHORT_OF_RAM[name])
    assert not made["fits"]
    assert "host" in json.dumps(made["problems"]).lower()
    assert not made["kernels_checked"]
    assert not made["launches"]


def test_what_kimi_k3_has_besides_its_experts_is_too_much_for_an_h100(plan):
    made = plan(Deployment(model="Kimi-K3", flags="--gpu h100 --host-memory 2TiB"))
    assert not made["fits"]
    assert made["memory"]["device"]["items"]["weights"] > made["gpu"]["memory"]


def test_a_decode_node_has_less_workspace_than_a_prefill_node(plan, uncompiled):
    decode = plan(FITTING["deepseek-decode-node"])["memory"]["device"]["items"]
    prefill = plan(FITTING["deepseek-prefill-node"])["memory"]["device"]["items"]
    assert decode["workspace"] < prefill["workspace"]
