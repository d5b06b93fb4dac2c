import json
import shlex

import pytest

from snugllm.spec.sizes import GIB
from tests.support.checkpoints import REAL_WIDTH


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    REAL_WIDTH["qwen3_moe"].to_json_file("my model.json")
    return "my model.json"


def test_gpus_are_listed(command):
    status, out, _ = command("gpus")
    assert status == 0
    assert ["mi300x", "gfx942"] in [line.split()[:2] for line in out.splitlines()]


def test_sizes_describe_another_machine_and_are_not_capped(command, config):
    sizes = ("--gpu-memory", "100 GiB", "--host-memory", "9t")
    plan = json.loads(command("plan", config, "--gpu", "Ascend 910B", *sizes, "--json")[1])
    assert (plan["memory"]["device"]["capacity"], plan["memory"]["host"]["capacity"]) == (95 * GIB, 9216 * GIB)


def test_without_triton_only_memory_is_planned(command, config):
    plan = json.loads(command("plan", config, "--gpu", "ascend-910b", "--json")[1])
    assert (plan["fits"], plan["servable"], plan["kernels_checked"], plan["launches"]) == (True, False, False, [])
    status, out, _ = command("plan", config, "--gpu", "ascend-910b", "--explain")
    assert status == 0
    assert "unchecked" in out
    assert "snug serve" not in out


def test_the_ceiling_is_bandwidth_over_the_weights_that_a_token_reads(command, config):
    layers = ("--hf-overrides", '{"num_hidden_layers": 48}')
    plan = json.loads(
        command("plan", config, "--gpu", "h100", "--gpu-memory", "1g", "--gpu-experts", "128", *layers, "--json")[1]
    )
    active = 48 * (2048 * (2 * 4096 + 2 * 512 + 128) + 8 * 3 * 2048 * 768) + 151936 * 2048
    assert plan["decode_ceiling"] == pytest.approx(3352e9 / (2 * active), rel=1e-3)


def test_unified_memory_is_one_pool(command, config):
    memory = json.loads(command("plan", config, "--gpu", "dgx-spark", "--host-memory", "2g", "--json")[1])["memory"]
    assert memory["device"]["capacity"] == int(0.95 * 2 * GIB)
    assert memory["device"]["items"]["process_allowance"] == 4 * GIB
    assert memory["host"]["items"] == {"experts": 0, "prefix_cache": 0}


def test_the_report_explains_its_tiles_and_ends_in_a_command(command, config):
    options = ["--max-model-len", "4000", "--hf-overrides", '{"rms_norm_eps":0.00001}', "--skip-tokenizer-init"]
    status, out, _ = command("plan", config, "--gpu", "rtx-4090", "--host-memory", "64g", *options, "--explain")
    assert (status, out.splitlines()[0]) == (0, "my model.json fits this machine.")
    assert max(map(len, out.splitlines())) <= 80
    line = out.partition("To run it:")[2].partition("\n\n")[0].replace("\\\n", "")
    assert shlex.split(line) == ["snug", "serve", config, *options]
    assert "not triton: it is slower" in out
    assert "bytes of shared memory, and the limit is 101,376" in " ".join(out.split())


@pytest.mark.parametrize(("flags", "cause"), [(["t4"], "t4 is sm_75"), (["h100", "--device", "cpu"], "Leave one")])
def test_a_gpu_that_cannot_be_planned_for_is_refused(command, config, flags, cause):
    status, _, errors = command("plan", config, "--gpu", *flags)
    assert status == 2
    assert cause in errors
