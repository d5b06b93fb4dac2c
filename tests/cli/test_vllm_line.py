"""`snug serve` takes vLLM's command line, and its file of options."""

import codecs
import json
import shlex

import pytest

from snugllm.compat.config_file import read_config_file
from snugllm.spec.errors import BadInputError
from snugllm.spec.server_options import ServerOptions
from tests.support.checkpoints import REAL_WIDTH

CONFIG = """\
# Modèle du café
model: a/b
host: "localhost"
port: 8100
served-model-name: [café, 3.10]
revision: 0123456
tensor_parallel_size: 2
max-model-len: 32K
gpu-memory-utilization: 0.9
dtype: half
enable-prefix-caching: false
trust-remote-code: false
enable-expert-parallel: true
enable-auto-tool-choice: true
uvicorn-log-level: info
api-key:
speculative-config:
  method: ngram
  num_speculative_tokens: 3
"""
CONFIGURED = {
    "served_model_name": ["café", "3.10"],
    "revision": "0123456",
    "tensor_parallel_size": 2,
    "max_model_len": 32768,
    "gpu_memory_utilization": 0.9,
    "dtype": "float16",
    "enable_prefix_caching": False,
    "enable_expert_parallel": True,
    "speculative_config": {"method": "ngram", "num_speculative_tokens": 3},
}


@pytest.fixture
def serve(command, monkeypatch):
    """Gives what the server would have been started with, or None, and the errors."""
    calls = []
    monkeypatch.setattr("snugllm.server.serve.serve", lambda *arguments: calls.append(arguments))
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    monkeypatch.delenv("SNUG_API_KEY", raising=False)

    def run(line):
        calls.clear()
        status, _, errors = command("serve", *shlex.split(line))
        assert status == (0 if calls else 2), errors
        return (calls[0] if calls else None), errors

    return run


@pytest.fixture
def file(tmp_path):
    (tmp_path / "serve.yaml").write_text(CONFIG, encoding="utf-8")
    return tmp_path / "serve.yaml"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("a/b -tp 2", {"tensor_parallel_size": 2}),
        ("-tp=2 -ep a/b", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        ("--model a/b --max_num_seqs 8", {"max_num_seqs": 8}),
        (
            "a/b --max-model-len 32K --max-num-batched-tokens 2.5k",
            {"max_model_len": 32768, "max_num_batched_tokens": 2500},
        ),
        ("a/b --kv-cache-tokens=1M --max-model-len -1", {"kv_cache_tokens": 2**20}),
        ("a/b --max-model-len auto --no-trust-remote-code", {}),
        ("a/b --served-model-name x y --dtype half", {"served_model_name": ["x", "y"], "dtype": "float16"}),
        ("--served-model-name x a/b", {"served_model_name": ["x"]}),
        ("--api-key k a/b", {"api_key": "k"}),
        ("a/b --api-key --k_1", {"api_key": "--k_1"}),
        ("a/b --hf-overrides.a_b.c 1", {"hf_overrides": {"a_b": {"c": 1}}}),
        ("a/b --seed 0 --download-dir /data", {"seed": 0, "download_dir": "/data"}),
        ("a/b --override-generation-config.top_k 5", {"override_generation_config": {"top_k": 5}}),
        ("--enforce-eager -- a/b", {}),
    ],
)
def test_vllms_spellings_are_obeyed(serve, line, expected):
    assert serve(line)[0] == ("a/b", ServerOptions.parse(**expected), "127.0.0.1", 8000)


@pytest.mark.parametrize(
    "flags",
    [
        "--enable-auto-tool-choice",
        "--enforce-eager",
        "--no-enable-lora",
        "--swap-space 4",
        "-pp 1",
        "-O3",
        "--max-logprobs 20",
        "--generation-config auto",
        "--load-format safetensors",
        "--kv-cache-dtype bfloat16",
        """--limit-mm-per-prompt '{"image": 0}'""",
    ],
)
def test_a_needless_flag_is_accepted_and_named_before_or_after_the_model(serve, flags):
    for line in (f"a/b {flags}", f"{flags} a/b"):
        served, errors = serve(line)
        assert served == ("a/b", ServerOptions(), "127.0.0.1", 8000)
        assert f"Not used: {flags.split()[0]} (" in errors


@pytest.mark.parametrize(
    "flags",
    [
        "--ssl-keyfile secret",
        "--ssl_certfile=secret",
        "--enable-ssl-refresh",
        "--middleware secret.Guard",
        "--uds secret",
        "--api-key secret secret2",
        "--enable-lora",
        "--lora-modules a=secret b=c",
        "--max-lora-rank 64",
        "-pp 2",
        "--tokenizer c/d",
        "--generation-config vllm",
        """--override-generation-config '{"temprature": 0}'""",
        "--tokenizer-mode mistral",
        "--logprobs-mode processed_logits",
        "--max-model-len 32KB",
        "--max-model-len",
        "--context-length 8 --max-model-len 9",
        "--dtype int3",
        "--frobnicate secret",
    ],
)
def test_a_flag_that_cannot_be_done_without_is_refused_by_name(serve, flags):
    served, errors = serve(f"a/b {flags}")
    assert served is None
    assert flags.replace("=", " ").split()[0] in errors
    assert "secret" not in errors


def test_vllms_key_in_the_environment_is_not_dropped(serve, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    served, errors = serve("a/b")
    assert (served, "SNUG_API_KEY" in errors, "secret" in errors) == (None, True, False)
    assert serve("a/b --api-key k")[0]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_a_config_reads_the_same_however_it_is_saved(serve, file, mark, encoding, newline):
    file.write_bytes(mark + CONFIG.replace("\n", newline).encode(encoding))
    assert serve(f"--config {file}")[0] == ("a/b", ServerOptions.parse(**CONFIGURED), "localhost", 8100)


def test_typed_flags_win_over_the_config_which_wins_over_a_launch_line(serve, file):
    typed = "--served-model-name x -tp 1 --enable-prefix-caching --dtype auto --no-enable-expert-parallel --port 1"
    served, _ = serve(f"c/d {typed} --config={file} --from-command 'vllm serve --max-model-len 9 --max-num-seqs 3'")
    changes = {"served_model_name": ["x"], "tensor_parallel_size": 1, "enable_prefix_caching": True, "dtype": "auto"}
    changes |= {"enable_expert_parallel": False, "max_num_seqs": 3}
    assert served == ("c/d", ServerOptions.parse(**CONFIGURED | changes), "localhost", 1)


def test_a_servers_config_serves_a_plan(command, tmp_path):
    REAL_WIDTH["granitemoe"].to_json_file(tmp_path / "granite.json")
    (tmp_path / "serve.yaml").write_text(f"model: {tmp_path}/granite.json\nport: 1\nmax-model-len: 1K\ndevice: cpu")
    status, out, _ = command("plan", "--json", "--config", tmp_path / "serve.yaml")
    plan = json.loads(out)
    assert (status, plan["max_model_len"]) == (0, 1024)
    assert "Not used: --port" in plan["warnings"][-1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("max-model-length: 5", "serve.yaml, Snug has no option max-model-length. Did you mean max-model-len?"),
        ("ssl-keyfile: secret", "--ssl-keyfile"),
        ("api-key: [secret, secret2]", "--api-key takes one value"),
        ('api-key: "secret\nport: 1', "line 1, column 10"),
        ("api-key: yes", "api-key takes a value"),
        ("trust-remote-code: maybe", "takes true or false"),
        ("config: other.yaml", "cannot have the key config"),
        ("--port 1", "a line for each option"),
        ("hf-overrides: &a {b: *a}", "cannot be written as JSON"),
        ("port: !!python/name:os.getcwd", "is not YAML"),
    ],
)
def test_a_bad_config_is_refused_with_the_cause(serve, file, text, cause):
    file.write_text(text)
    served, errors = serve(f"a/b --config {file}")
    assert served is None
    assert cause in errors
    assert "secret" not in errors


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "Cannot read --config"),
        ("a: é".encode("cp1252"), "Save it as UTF-8"),
        (b"#" * 2**18, "over 128.0 KiB"),
        (b"a: " + b"{a: " * 600 + b"}" * 600, "nested too deeply"),
        (b"a: &a [1]\nb: [" + b"*a," * 13 + b"]", "12 YAML aliases"),
    ],
    ids=["absent", "cp1252", "large", "deep", "aliases"],
)
def test_a_file_that_cannot_be_read_is_refused(tmp_path, content, cause):
    if content:
        (tmp_path / "a.yaml").write_bytes(content)
    with pytest.raises(BadInputError, match=cause):
        read_config_file(tmp_path / "a.yaml")
