import json
import shutil
import socket
import subprocess
import sys

import pytest

from snugllm import LLM, SamplingParams
from tests.support.checkpoints import REAL_WIDTH, SMOLLM2, greedy_cases
from tests.support.parity import generate
from tests.support.server import SNUG

SMOL = (SMOLLM2, "--dtype", "float32", "--max-model-len", "128", "--temperature", "0")


@pytest.fixture
def snug(command):
    return lambda *args, **kwargs: command(*args, "--device", "cpu", **kwargs)


@pytest.mark.parametrize("command", [[], ["serve"]], ids=str)
def test_help_does_not_import_torch(command):
    done = subprocess.run([sys.executable, "-X", "importtime", *SNUG[1:], *command, "--help"], capture_output=True)
    assert done.returncode == 0
    assert (b"--max-num-batched-tokens" if command else b"generate") in done.stdout
    assert b"torch" not in done.stderr


def test_listing_gpus_does_not_import_torch():
    done = subprocess.run([sys.executable, "-X", "importtime", *SNUG[1:], "gpus"], capture_output=True)
    assert b"rtx-4090" in done.stdout
    assert b"torch" not in done.stderr


def test_plan_needs_only_a_config(snug, tmp_path):
    REAL_WIDTH["granitemoe"].to_json_file(tmp_path / "granite.json")
    status, out, _ = snug("plan", tmp_path / "granite.json", "--json", "--kv-cache-tokens", 8000)
    plan = json.loads(out)
    assert (status, plan["fits"], plan["gpu"], plan["kv_cache_tokens"]) == (0, True, None, 8000)
    assert plan["memory"]["device"]["items"]["kv_cache"] == 8000 * 2 * 2 * 8 * 64 * 2
    assert {"kernel": "FusedExperts", "backend": "native", "shared_memory": None} in plan["launches"]

    status, out, _ = snug("plan", tmp_path / "granite.json", "--host-memory", "200 MB")
    assert status == 1
    assert "does not fit" in out.splitlines()[0]
    assert max(map(len, out.splitlines()[1:])) <= 80


@pytest.mark.hub
def test_generate_writes_only_the_answer(snug):
    case = greedy_cases(SMOLLM2)[0]
    system, user = (message["content"] for message in case["messages"])
    assert snug("generate", *SMOL, "--system", system, "--prompt", user, "--max-tokens", 32)[:2] == (
        0,
        case["text"] + "\n",
    )
    assert snug("generate", *SMOL, "--raw", "--prompt", "The capital of France is", "--stop", ".")[:2] == (
        0,
        " Paris\n",
    )


def test_generate_without_a_tokeniser_speaks_token_ids(snug, small_moe):
    with LLM(small_moe, device="cpu", skip_tokenizer_init=True) as llm:
        (expected,) = generate(llm, [[1, 2, 3]], SamplingParams(seed=5, max_tokens=4))
    _, out, _ = snug(
        "generate", small_moe, "--skip-tokenizer-init", "--prompt", "[1, 2, 3]", "--seed", 5, "--max-tokens", 4
    )
    assert list(map(int, out.split())) == expected


@pytest.mark.hub
def test_chat_remembers_clears_and_survives_an_overlong_message(snug):
    typed = f"My name is Ada.\n{'word ' * 200}\nWhat is my name?\n/clear\nWhat is my name?\n"
    status, out, err = snug("chat", *SMOL, "--max-tokens", 12, "--stop", "\n", typed=typed)
    _, remembered, cleared = out.splitlines()
    assert status == 0
    assert "Ada" in remembered
    assert "Ada" not in cleared
    assert "maximum context length" in err


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        (["--hf-overrides", '{"model_type": "mamba"}'], 2, "architecture mamba"),
        (["--hf-overrides", '{"hidden_size": 52}'], 2, "has the shape"),
        (["--host-memory", "1MiB"], 1, "does not fit"),
        (["--shared-memory", "101376"], 2, "caps a GPU"),
        (["--chat-template", "no-such-file"], 2, "--chat-template"),
    ],
    ids=str,
)
def test_a_failure_is_one_message_and_a_status(snug, small_moe, flags, status, cause):
    ended, out, err = snug("generate", small_moe, "--prompt", "a", *flags)
    assert (ended, out) == (status, "")
    assert cause in err
    assert "Loading" not in err


def test_serve_reports_the_engines_refusal_as_its_own(small_moe, tmp_path):
    folder = shutil.copytree(small_moe, tmp_path / "model")
    (folder / "model.safetensors").write_bytes(b"cut short")
    done = subprocess.run([*SNUG, "serve", folder, "--port", "0", "--device", "cpu"], capture_output=True, text=True)
    assert done.returncode == 2
    (line,) = done.stderr.splitlines()
    assert "truncated" in line


def test_serve_finds_a_port_in_use_before_loading(snug, small_moe):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, err = snug("serve", small_moe, "--port", taken.getsockname()[1])
    assert status == 1
    assert "in use" in err


@pytest.mark.parametrize("words", ["plan", "serve", "generate --prompt Hi", "chat", "bench", "tune"])
@pytest.mark.parametrize("flag", ["--tool-call-parser", "--reasoning-parser"])
def test_an_unknown_parser_is_refused_before_the_model_is_looked_for(command, words, flag):
    status, _, err = command(*words.split(), "./absent", flag, "nonesuch")
    assert status == 2
    assert f"{flag} cannot be 'nonesuch'. Choose auto, none" in err
