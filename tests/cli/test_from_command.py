import json
from functools import partial

import pytest

from snugllm.compat.llama_cpp import LlamaCpp
from snugllm.compat.table import ARGPARSE_TABLE, LLAMA_CPP_TABLE, find_rule, rules
from snugllm.compat.translate import Translation
from snugllm.compat.values import READERS
from snugllm.spec.errors import BadInputError
from snugllm.spec.server_options import FLAGS, ServerOptions
from tests.support import launches
from tests.support.checkpoints import REAL_WIDTH

GLM = """python3 -m sglang.launch_server --host 127.0.0.1 --port 6399 --model /models/GLM-4.7-FP8/ \\
  --kt-weight-path /models/GLM-4.7-FP8/ --kt-cpuinfer 40 --kt-threadpool-count 1 --kt-num-gpu-experts 0 \\
  --kt-method FP8 --kt-gpu-prefill-token-threshold 100 --attention-backend flashinfer --trust-remote-code \\
  --mem-fraction-static 0.98 --chunked-prefill-size 8192 --max-running-requests 1 --max-total-tokens 8000 \\
  --served-model-name glm-4.7 --tool-call-parser glm47 --reasoning-parser glm45 --disable-shared-experts-fusion"""


translate = partial(launches.translate, serving=False)


@pytest.fixture
def config(tmp_path):
    REAL_WIDTH["qwen3_moe"].to_json_file(tmp_path / "config.json")
    return tmp_path / "config.json"


@pytest.fixture
def served(monkeypatch):
    calls = []
    monkeypatch.setattr("snugllm.server.serve.serve", lambda *arguments: calls.append(arguments))
    return calls


@pytest.mark.parametrize(
    ("flags", "values"),
    [
        ("--no-enable-prefix-caching", {"enable_prefix_caching": False}),
        ("--enable-prefix-caching", {"enable_prefix_caching": True}),
        ("--disable-radix-cache", {"enable_prefix_caching": False}),
        ("--revision v2 --tokenizer-revision v2", {"revision": "v2"}),
        ("""--allowed-origins '["https://a.example"]'""", {"allowed_origins": '["https://a.example"]'}),
    ],
)
def test_flags_that_keep_clients_apart_or_pin_the_model_are_obeyed(flags, values):
    assert translate(f"vllm serve org/model {flags}", serving=True)[0] == {
        "model": "org/model",
        **values,
    }


def test_a_ktransformers_line_is_served_and_each_unused_flag_is_named(command, served):
    status, _, errors = command("serve", "--from-command", GLM)
    options = ServerOptions.parse(
        gpu_experts=0,
        cpu_threads=40,
        stream_threshold=100,
        max_num_batched_tokens=8192,
        max_num_seqs=1,
        kv_cache_tokens=8000,
        trust_remote_code=True,
        served_model_name="glm-4.7",
        tool_call_parser="glm47",
        reasoning_parser="glm45",
    )
    assert (status, served) == (0, [("/models/GLM-4.7-FP8/", options, "127.0.0.1", 6399)])
    assert {word.rstrip(",") for word in errors.split() if word.startswith("--")} == {
        *("--kt-weight-path", "--kt-threadpool-count", "--kt-method", "--attention-backend", "--mem-fraction-static"),
        "--disable-shared-experts-fusion",
    }


@pytest.mark.parametrize(
    "text",
    [
        "vllm serve a/b -tp 8",
        "--model a/b --tp=8",
        "sglang serve --model_path a/b --tp-size 2 --tensor-parallel 8",
        "kt run a/b --tp 8",
        "$ python -m vllm.entrypoints.openai.api_server \\  \r\n  --model 'a/b' \\\r\n> -tp \"8\"\r\n",
        "# It's big\nvllm serve a/b \\ # the model\n # --tp 4 \\\n  --tp 8  # all of them",
        "vllm serve a/b \\ --tp 8 \\",
        "vllm serve a/b\\\n--tp 8",
        "nohup /opt/bin/vllm serve a/b --tp 8 > log 2>&1 < /dev/null &",
        "vllm serve a/b -tensor-parallel-size 8 &>log",
        "vllm\u00a0serve \u201ca/b\u201d \u2014tensor-parallel-size \u20188\u2019",
        "python ktransformers/server/main.py --model_path a/b --tp 8",
        "ktransformers --model_path a/b --tp 8",
    ],
)
def test_a_line_reads_the_same_however_it_is_pasted(text):
    assert translate(text) == ({"model": "a/b", "tensor_parallel_size": 8}, "")


@pytest.mark.parametrize(
    ("before", "named"),
    [
        ("HF_TOKEN=secret B='x y' vllm serve", "HF_TOKEN, B"),
        ("export HF_TOKEN=$(cat secret); cd ktransformers && env B=1 vllm serve", "HF_TOKEN, B"),
        ("numactl -N 1 -m 1 python -m ktransformers.local_chat --model_path", "numactl"),
        ("docker run -p 80:80 --env 'HF_TOKEN=secret' -e B --ipc=host vllm/vllm-openai:latest", "HF_TOKEN, B docker"),
        ("docker run -e HF_TOKEN=secret lmsysorg/sglang python3 -m sglang.launch_server --model", "HF_TOKEN docker"),
    ],
)
def test_what_surrounds_the_engine_is_named_without_its_values(before, named):
    values, warnings = translate(f"{before} a/b --tp 8", serving=True)
    assert values == {"model": "a/b", "tensor_parallel_size": 8}
    assert " ".join(line.removeprefix("Not used: ").partition(" (")[0] for line in warnings.splitlines()) == named


@pytest.mark.parametrize(
    ("text", "folder"),
    [
        ("cd /srv && vllm serve a/b --download-dir new", "/srv/new"),
        ("docker run -v /srv:/data vllm/vllm-openai a/b --download-dir /data/new", "/srv/new"),
        ("docker run vllm/vllm-openai a/b --download-dir /tmp", None),
    ],
)
def test_downloads_go_where_this_machine_has_the_launchs_folder(text, folder):
    values, warnings = translate(text)
    assert values.get("download_dir") == folder
    assert ("--download-dir" in warnings) == (folder is None)


def test_a_shells_script_is_read():
    assert translate("docker run image bash -c 'pip list && vllm serve a/b'")[0] == {"model": "a/b"}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--max-model-len 32k --max-num-batched-tokens 8K", {"max_model_len": 32000, "max_num_batched_tokens": 8192}),
        ("--max-model-len 4096 --max-model-len auto --chunked-prefill-size -1", {}),
        ("--dtype half --kv-cache-dtype fp8_e4m3", {"dtype": "float16", "kv_cache_dtype": "fp8"}),
        ("--dtype bf16 --gpu-memory-utilization .9", {"dtype": "bfloat16", "gpu_memory_utilization": 0.9}),
        ("--trust-remote-code --no-trust-remote-code --no-enable-lora -pp 1", {"trust_remote_code": False}),
        ("-ep", {"enable_expert_parallel": True}),
        ("--ep 8", {"enable_expert_parallel": True}),
        ("--ep-size 1", {"enable_expert_parallel": False}),
        ("--disaggregation-mode decode", {"role": "decode"}),
        ("""--kv-transfer-config '{"kv_connector": "X", "kv_role": "kv_producer"}'""", {"role": "prefill"}),
        ("--kv-transfer-config.kv_role=kv_consumer --kv-transfer-config.kv_connector X", {"role": "decode"}),
        (
            r'--hf-overrides "{\"a\": {\"b\": 1}}" --hf-overrides.a.c_d 2 --rope-theta 1e6',
            {"hf_overrides": {"a": {"b": 1, "c_d": 2}, "rope_theta": 1e6}},
        ),
        ("--default-chat-template-kwargs.thinking false", {"default_chat_template_kwargs": {"thinking": False}}),
        ("--chat-template ./tools.jinja", {"chat_template": "./tools.jinja"}),
        ("--served-model-name x y $MORE", {"served_model_name": ["x", "y"]}),
        ("--served-model-name '$5'", {"served_model_name": "$5"}),
        ("--cpu_infer 65 --cache_lens 32768", {"cpu_threads": 65, "kv_cache_tokens": 32768}),
        ("--port $PORT --download-dir $(mktemp -d) --api-key <your key>", {}),
        ("--download-dir /data/models --random-seed 7", {"download_dir": "/data/models", "seed": 7}),
        (
            """--override-generation-config '{"top_k": 5}' --temperature 0.3 --max_new_tokens 1k""",
            {"override_generation_config": {"top_k": 5, "temperature": 0.3, "max_new_tokens": 1000}},
        ),
    ],
)
def test_values(flags, expected):
    assert translate(f"vllm serve a/b {flags}")[0] == {"model": "a/b", **expected}


@pytest.mark.parametrize(
    ("flags", "expected", "warning"),
    [
        ("--chat-template llama-2", {}, "uses the model's own"),
        ("--generation-config vllm", {}, "generation_config.json, so answers may differ"),
        ("--generation-config $DIR/x", {}, "generation_config.json, so answers may differ"),
        ("--tokenizer-mode mistral", {}, "so prompts may differ"),
        (
            """--override-generation-config '{"top_k": 5, "typical_p": 0.5}'""",
            {"override_generation_config": {"top_k": 5}},
            "typical_p (Snug has no such default",
        ),
        ("--frobnicate 3 -zz", {}, "--frobnicate, -zz (unknown to Snug)"),
        ("--trust-remote-code $MORE", {"trust_remote_code": True}, "$MORE (not set)"),
        ("--tp 2 HF_TOKEN=secret", {"tensor_parallel_size": 2}, "a word after --tp (no flag"),
        ("--tp 2 2>&1 | tee -a log", {"tensor_parallel_size": 2}, "Not used: tee ("),
        (
            "--speculative-algorithm STANDALONE --speculative-num-steps 3",
            {},
            "--speculative-num-steps (--speculative-c",
        ),
        ("--speculative-config '{method: mtp}'", {}, "--speculative-config (its value is not JSON"),
        ("--speculative-eagle-topk 4", {}, "--speculative-eagle-topk (Snug drafts one chain"),
        ("--kt-method RAWINT4 --kt-weight-path /copy", {}, "--kt-method, --kt-weight-path"),
        (
            "--max-running-requests 512 --chunked-prefill-size 256",
            {"max_num_seqs": 256, "max_num_batched_tokens": 256},
            "--max-num-seqs is 256, not the line's 512",
        ),
    ],
)
def test_warnings(flags, expected, warning):
    values, warnings = translate(f"vllm serve a/b {flags}")
    assert values == {"model": "a/b", **expected}
    assert warning in warnings


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (" \n", "is empty"),
        ("ls -l", "no launch lines"),
        ("vllm serve a/b & vllm serve a/c", "2 launch lines"),
        ("vllm serve a/b \\\n --api-key 'secret", "unclosed quote: the ' at line 2, column 12"),
        ("vllm serve --tp 2", "Name a MODEL"),
        ("vllm serve $MODEL", "MODEL from the line: Snug cannot resolve $MODEL, which is not set"),
        ('--tp "$(nvidia-smi -L | wc -l)"', "--tp from the line: Snug cannot resolve the output of the command"),
        ("--tp --trust-remote-code", "--tp from the line: it has no value"),
        ("--context-length long", "--context-length from the line: 'long' is not a whole number"),
        ("--max-running-requests 0", "--max-running-requests from the line: --max-num-seqs must be at least 1"),
        ("--hf-overrides {a:1}", "not JSON"),
        ("--kv-cache-dtype fp8_e5m2", "Give Snug --kv-cache-dtype fp8"),
        ("--pipeline-parallel 2", "no pipeline parallelism"),
        ("--dp 8", "no data parallelism"),
        ("--lora-paths a=b c=d", "no LoRA"),
        ("--model a/b --kt-weight-path a/b --kt-method AMXINT4", "--kt-method from the line"),
        ("--model a/b --kt-weight-path /converted", "--kt-weight-path from the line"),
        ("--model_path a/b --gguf_path /gguf", "--gguf_path from the line"),
    ],
)
def test_bad_input_is_one_line_and_status_2(command, text, cause):
    status, out, errors = command("plan", "--from-command", text)
    assert (status, out, errors.count("\n")) == (2, "", 1)
    assert cause in errors
    assert "secret" not in errors


def test_any_other_quantization_must_be_the_checkpoints_own(config):
    fp8 = '{"quantization_config": {"quant_method": "fp8"}}'
    assert "reads the format" in translate(f"vllm serve {config} -q fp8", hf_overrides=fp8)[1]
    for name, overrides in (("gguf", None), ("awq_marlin", fp8)):
        with pytest.raises(BadInputError, match="does not quantise"):
            translate(f"vllm serve {config} -q {name}", hf_overrides=overrides)


def test_quantization_fp8_quantises_a_16_bit_checkpoint(command, config):
    _, out, _ = command("plan", "--json", "--device", "cpu", "--from-command", f"vllm serve -q fp8 --model {config}")
    assert "quantised on loading" in out


def test_snugs_own_arguments_win_even_at_their_defaults(command, served):
    line = "vllm serve $MODEL -tp $GPUS --port 1 --dtype half --max-total-tokens 64"
    own = ("--tp", 1, "--port", 8000, "--dtype", "auto", "--max-model-len", 128)
    errors = command("serve", "mine", "--from-command", line, *own)[2]
    assert served == [("mine", ServerOptions.parse(max_model_len=128, kv_cache_tokens=128), "127.0.0.1", 8000)]
    assert "MODEL, -tp, --port, --dtype (overridden" in errors


def test_serve_warns_of_an_open_host(command, served):
    assert "0.0.0.0, may let other machines in" in command("serve", "--from-command", "--model a/b --host 0.0.0.0")[2]
    assert served == [("a/b", ServerOptions.parse(), "0.0.0.0", 8000)]


@pytest.mark.parametrize(
    "text",
    [
        "vllm serve a/b --admin-api-key secret secret2",
        "vllm serve a/b --middleware secret.Guard",
        "llama-server -m a.gguf --api-key-file secret",
    ],
)
def test_serve_refuses_to_drop_a_key(command, served, text):
    status, _, errors = command("serve", "--from-command", text)
    assert (status, served) == (2, [])
    assert "protected" in errors
    assert "secret" not in errors + translate(text)[1]


def test_serve_takes_the_key_and_the_parsers_that_snug_has(command, served):
    line = "vllm serve a/b --host :: --api-key secret secret2 --tool-call-parser deepseek_v31 --reasoning-parser olmo3"
    errors = command("serve", "--from-command", line)[2]
    assert served == [("a/b", ServerOptions.parse(api_key="secret", tool_call_parser="deepseek_v31"), "::", 8000)]
    assert "no olmo3 parser" in errors
    assert "all but the first --api-key" in errors
    assert "other machines" not in errors
    assert "secret" not in errors + repr(served)


def test_the_plan_carries_the_warnings_and_nothing_is_run(command, config, tmp_path):
    line = f"A=$(touch {tmp_path}/ran) vllm serve {config} --max-model-len 4K --api-key=secret"
    arguments = ("plan", "--gpu", "ascend-910b", "--host-memory", "64g", "--from-command", line)
    status, out, errors = command(*arguments, "--json")
    plan = json.loads(out)
    assert (status, errors, plan["max_model_len"]) == (0, "", 4096)
    assert [warning.partition(" (")[0] for warning in plan["warnings"][-2:]] == ["Not used: --api-key", "Not used: A"]
    assert "Not used: --api-key" in command(*arguments)[1]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("table", [ARGPARSE_TABLE, LLAMA_CPP_TABLE])
def test_every_rule_of_the_table_is_sound(table):
    targets = {"", "model", "host", "port", "llama_cpp", *(option.name for option in FLAGS)}
    names = [name for rule in rules(table) for name in rule.flags]
    assert len(names) == len(set(names))
    for rule in rules(table):
        assert rule.maps_to != "llama_cpp" or rule.key in LlamaCpp.__dataclass_fields__
        assert rule.maps_to in targets
        assert rule.read in READERS
        assert bool(rule.maps_to) != bool(rule.refused or (rule.no_effect and not rule.needless_if))
        assert not rule.needless_if or (rule.no_effect and hasattr(Translation, f"_{rule.needless_if}"))
        assert not rule.unless or (rule.no_effect and hasattr(Translation, f"_{rule.unless}"))
        assert all(find_rule(name, table) is rule for name in rule.flags)
