"""`--from-command` reads Compose files and `docker run`, and leaves the container behind."""

import os

import pytest

from tests.support.launches import refusal, translate

pytestmark = pytest.mark.usefixtures("empty_surroundings")

COMPOSE = """x-engine: &engine
  image: vllm/vllm-openai:latest
  volumes:
    - ./weights:/models:ro
services:
  ui:
    image: some/ui
    command: --model other
  llm:
    <<: *engine
    ports: ["127.0.0.1:${PORT:-9000}:8000"]
    environment:
      VLLM_API_KEY: ${KEY}
      HF_TOKEN:
    command: >
      --model /models/${NAME} --host 0.0.0.0
      --served-model-name 'costs $$5'
      --hf-overrides '{"a": "b\\"c"}'
      --tensor-parallel-size ${TP:-${GPUS:-2}}
"""


def service(*lines):
    return "\n    ".join(["services:\n  llm:", *lines])


@pytest.mark.parametrize(("encoding", "ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_compose_file_is_read_with_its_env_file(tmp_path, encoding, ending):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "compose.yaml").write_text(COMPOSE, encoding, newline=ending)
    (tmp_path / "app" / ".env").write_text("NAME=qwen # the model\nKEY='a$b'\nPORT=1\n", encoding, newline=ending)
    os.environ["PORT"] = "9001"
    values, warnings = translate("app/compose.yaml")
    assert values == {
        "model": str(tmp_path / "app/weights/qwen"),
        "host": "127.0.0.1",
        "port": 9001,
        "api_key": "a$b",
        "served_model_name": "costs $5",
        "hf_overrides": {"a": 'b"c'},
        "tensor_parallel_size": 2,
    }
    assert warnings.startswith("Not used: HF_TOKEN (")


@pytest.mark.parametrize(
    "text",
    [
        service("image: vllm/vllm-openai", "command: [a/b, --max-model-len, 64]"),
        "```yaml\n" + service("command:\u00a0vllm serve --max-model-len 64") + "\n```",
        service("build: .", "command:", "- --model=a/b", "- --max-model-len 64"),
        service("entrypoint: python3 -m sglang.launch_server", "command: --model-path a/b", "  --context-length 64"),
        service("entrypoint: [bash, -lc]", "environment: [N=64]", "command: ['ls; vllm serve --max-model-len $$N']"),
        service("command: >", "  sh -c 'vllm serve a/b --max-model-len 64'"),
        service("extends: base", "command: a/b --max-model-len 64", "entrypoint: []")
        + "\n  base: {image: vllm/vllm-openai, entrypoint: sleep}",
        service("image: ghcr.io/ggml-org/llama.cpp:server", "environment: {LLAMA_ARG_CTX_SIZE: 64}"),
        "docker run --rm -it --gpus all --name vllm -eA=1 $IMAGE --model a/b --max-model-len 64",
        "docker run $IMAGE --max-model-len 64 --enforce-eager --model a/b",
        "docker run $OPTIONS -p 8000 $IMAGE vllm serve a/b --max-model-len 64",
        "docker run $OPTIONS vllm/vllm-openai a/b --max-model-len 64",
        "sudo podman run -d -e N=64 --entrypoint sh image -c 'vllm serve a/b --max-model-len $N'",
        "docker run -e LLAMA_ARG_CTX_SIZE=64 ghcr.io/ggml-org/llama.cpp:full-cuda --server -m a/b",
    ],
)
def test_each_way_to_give_a_container_its_command(text):
    assert translate(text, model="/nowhere")[0] == {"max_model_len": 64}


@pytest.mark.parametrize(
    ("options", "address"),
    [
        ("-p 9000:8000", {"host": "0.0.0.0", "port": 9000}),
        ("-p 1:2 -p 127.0.0.1:9000:8000/tcp", {"host": "127.0.0.1", "port": 9000}),
        ("--publish=[::1]:9000:8000", {"host": "::1", "port": 9000}),
        ("--network host", {"host": "0.0.0.0"}),
        ("", {}),
    ],
)
def test_snug_listens_no_more_widely_than_the_container_did(options, address):
    assert translate(f"docker run {options} vllm/vllm-openai a/b --host 0.0.0.0")[0] == {"model": "a/b", **address}


@pytest.mark.parametrize(
    ("text", "model"),
    [
        ("docker run -v ~/w:/in -v /o:/in/x vllm/vllm-openai /in/y", "/home/me/w/y"),
        ("docker run -v ~/w:/in --mount type=bind,src=/o,dst=/in/x vllm/vllm-openai /in/x/y", "/o/y"),
        ("docker run -v /w:/in vllm/vllm-openai org/name", "org/name"),
        ("docker run -v named:/in vllm/vllm-openai /in/y", "/in/y"),
        (service("command: vllm serve /in/y", "volumes: [{type: bind, source: /w, target: /in}]"), "/w/y"),
    ],
)
def test_a_path_leads_out_through_its_volume(text, model):
    assert translate(text)[0] == {"model": model}


def test_one_of_several_services_is_chosen_by_name(tmp_path):
    (tmp_path / "c.yml").write_text(service("command: vllm serve a/b") + "\n  small: {command: vllm serve c/d}")
    assert "FILE:CHOICE, with one of these: llm, small" in refusal("c.yml")
    assert translate("c.yml:small")[0] == {"model": "c/d"}


MERGES = "".join(f"x{n + 1}: &x{n + 1} {{<<: [*x{n}, *x{n}]}}\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (service("command: vllm serve ${MODEL:?give one}"), "$MODEL, which is not set"),
        (service("command: vllm serve /in/y", "volumes: ['${DIR}:/in']"), "volume, and Snug cannot resolve $DIR"),
        (service("command: vllm serve a/b", "ports: ['${PORT}:8000']"), "published port: Snug cannot resolve $PORT"),
        (service("command: [vllm, serve, --hf-overrides, {a: 1}]"), "line 3 of the Compose file, which needs quotes"),
        (service("extends: {file: other.yaml, service: x}"), "docker compose config"),
        ("services:\n\tllm: {}", "line 2, column 1. YAML takes no tab"),
        ("services: " + "[" * 1000, "more than 64 levels"),
        (f"x0: &x0 {{a: b}}\n{MERGES}services: *x40", "100,000 steps"),
    ],
    ids=range(8),
)
def test_what_cannot_be_read_is_named(text, cause):
    assert cause in refusal(text)
