"""`snug plan` refuses what `snug serve` would refuse before it reads weights, and in the same words."""

import json
import shlex
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from snugllm import LLM, BadInputError
from snugllm.spec.options import flag
from snugllm.spec.server_options import ServerOptions
from snugllm.text.tokenizer import Tokenizer
from tests.support.checkpoints import SMALL, save_random
from tests.support.published import FORMATS
from tests.support.tokenisers import VOCAB, save_tokeniser

NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_tokeniser(save_random(SMALL["llama"], tmp_path_factory.mktemp("original")))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.fixture
def plan(command, folder):
    return lambda *flags: command("plan", folder, "--device", "cpu", "--max-model-len", 64, *flags)


def tensors(changes):
    def edit(folder):
        changed = load_file(folder / "model.safetensors") | changes
        save_file({name: each for name, each in changed.items() if each is not None}, folder / "model.safetensors")

    return edit


def write(name, content):
    return lambda folder: (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


def remove(pattern):
    return lambda folder: [path.unlink() for path in folder.glob(pattern)]


def lose_a_shard(folder):
    (folder / "model.safetensors").rename(folder / "one.safetensors")
    write("model.safetensors.index.json", {"weight_map": {NORM: "one.safetensors", "b": "two.safetensors"}})(folder)


FAULTS = {
    "k_scale": (tensors({"model.layers.0.self_attn.k_scale": torch.ones(99)}), {"kv_cache_dtype": "fp8"}),
    "lacks it": (tensors({NORM: None}), {}),
    "has the shape": (tensors({NORM: torch.ones(1)}), {}),
    "would be wrong": (tensors({"lm_head.weight_scale": torch.ones(1)}), {}),
    "truncated": (write("model.safetensors", "cut short"), {}),
    "two.safetensors": (lose_a_shard, {}),
    "only safetensors": (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), {}),
    "--trust-remote-code": (write("tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["own.Own", None]}}), {}),
    "Cannot load the tokeniser": (write("tokenizer.json", "{"), {}),
    "--skip-tokenizer-init": (remove("tokenizer*"), {}),
    "generation_config.json": (write("generation_config.json", {"top_p": 7}), {}),
    "same prompt": (remove("nothing"), {"chat_template": "{{ 'Hello' }}"}),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_what_cannot_start_gets_no_command(plan, folder, cause, capsys):
    edit, options = FAULTS[cause]
    edit(folder)
    with pytest.raises(BadInputError, match=cause) as refusal:
        LLM(folder, device="cpu", max_model_len=64, **options)
    assert "Loading" not in capsys.readouterr().err
    status, out, err = plan(*(word for name, value in options.items() for word in (flag(name), value)))
    assert (status, out) == (2, "")
    assert str(refusal.value) in err


def test_the_printed_command_gives_the_server_the_plans_options(plan, command, monkeypatch):
    given = {
        "role": "decode",
        "prefill_peers": "http://127.0.0.1:8001,http://127.0.0.1:8002",
        "allowed_origins": "https://a.example,https://b.example",
        "allowed_hosts": "*",
        "hf_overrides": '{"rms_norm_eps": 1e-05}',
        "served_model_name": "my model",
        "gpu_memory_utilization": 0.5,
    }
    flags = [word for name, value in given.items() for word in (flag(name), value)]
    _, out, _ = plan(*flags, "--no-enable-prefix-caching", "--trust-remote-code")
    served = []
    monkeypatch.setattr("snugllm.server.serve.serve", lambda _, options, *__: served.append(options))
    assert command(*shlex.split(out.partition("To run it:")[2].replace("\\\n", ""))[1:])[0] == 0
    expected = ServerOptions.parse(
        **given, device="cpu", max_model_len=64, enable_prefix_caching=False, trust_remote_code=True
    )
    (options,) = served
    assert options.engine.peers == expected.engine.peers
    assert (options.origins, options.hosts) == (expected.origins, expected.hosts)
    expected_values = expected.flag_values()
    for option, value in options.flag_values().items():
        if option.name not in ("prefill_peers", "allowed_origins", "allowed_hosts"):
            assert value == expected_values[option]


def test_an_fp8_cache_is_advised_with_calibrated_scales_too(plan, folder):
    def advice(pool):
        return plan("--kv-cache-tokens", pool, "--host-memory", "3GiB", "--dtype", "float32")[1]

    pool = next(2**power for power in range(18, 26) if "--kv-cache-dtype fp8" in advice(2**power))
    tensors({"model.layers.0.self_attn.k_scale": torch.ones(1)})(folder)
    assert "does not fit" in advice(pool)
    assert "--kv-cache-dtype fp8" in advice(pool)


def test_a_whole_checkpoint_has_no_notes(plan):
    status, out, _ = plan("--json")
    assert (status, json.loads(out)["warnings"]) == (0, [])


def test_a_config_alone_plans_and_says_what_is_unchecked(plan, folder):
    for pattern in ("model.*", "tokenizer*", "chat*"):
        remove(pattern)(folder)
    status, out, _ = plan()
    assert status == 0
    assert all(part in out for part in ("tensors are unchecked", "no tokeniser", "snug serve"))
    assert plan("--chat-template", "{{ 'Hello' }}")[0] == 2

    scheme = {"kv_cache_scheme": {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}}
    overrides = ("--hf-overrides", json.dumps({"quantization_config": FORMATS["fp8-channel"] | scheme}))
    assert plan(*overrides)[0] == 0
    assert plan(*overrides, "--kv-cache-dtype", "fp8")[0] == 0


def test_a_role_needs_nixl_and_its_network_devices(plan, monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")  # NIXL's agent changes it.
    status, _, err = plan("--role", "prefill", "--transfer-devices", "no-such-device")
    assert status == 2
    assert "--transfer-devices" in err
    monkeypatch.setitem(sys.modules, "nixl", None)
    status, _, err = plan("--role", "prefill")
    assert status == 2
    assert "pip install nixl" in err


@pytest.mark.parametrize("arguments", [("generate", "--prompt", "Hi"), ("chat",)], ids=str)
@pytest.mark.parametrize("template", ["", "Entry not found"])
def test_a_chat_with_a_models_useless_template_ends_before_the_load(command, folder, template, arguments):
    write("chat_template.jinja", template)(folder)
    status, out, err = command(arguments[0], folder, *arguments[1:], "--device", "cpu")
    assert (status, out) == (2, "")
    assert "The chat template of" in err
    assert "Loading" not in err


@pytest.mark.parametrize("arguments", [("generate", "--prompt", "Hi"), ("chat",)], ids=str)
def test_a_chat_loads_its_tokeniser_once(command, folder, monkeypatch, arguments):
    loads = []
    load = Tokenizer.__init__
    monkeypatch.setattr(Tokenizer, "__init__", lambda *given: loads.append(load(*given)))
    flags = (
        "--device",
        "cpu",
        "--max-tokens",
        1,
        "--max-model-len",
        64,
        "--chat-template",
        "{{ messages[-1].content }}",
    )
    overrides = ("--load-format", "dummy", "--hf-overrides", json.dumps({"vocab_size": VOCAB}))
    assert command(arguments[0], folder, *arguments[1:], *flags, *overrides, typed="Hi\n")[0] == 0
    assert len(loads) == 1
