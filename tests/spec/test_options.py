import pytest
import torch

from snugllm import BadInputError, SamplingParams
from snugllm.cli.app import app
from snugllm.spec.options import Options
from snugllm.spec.server_options import ServerOptions
from snugllm.spec.sizes import parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("24GiB", 24 * 2**30),
        ("24 GB", 24 * 10**9),
        ("24g", 24 * 2**30),
        (" 32760MiB ", 32760 * 2**20),
        ("1.5 tib", 3 * 2**39),
        ("101376", 101376),
        (101376, 101376),
    ],
)
def test_sizes_read_as_people_type_them(text, size):
    assert parse_size(text) == size


def test_options_take_text_or_python_values():
    parsed = Options.parse(dtype=torch.float16, host_memory="1g", hf_overrides='{"a": 1}', gpu_memory_utilization=1)
    assert parsed == Options(dtype="float16", host_memory=2**30, hf_overrides={"a": 1}, gpu_memory_utilization=1.0)


@pytest.mark.parametrize(
    ("given", "peers"),
    [
        ("http://127.0.0.1:8100/v1", ["http://127.0.0.1:8100"]),
        ("http://a:1/v1/, HTTP://B:2/ http://[::1]:3/v1", ["http://a:1", "http://b:2", "http://[::1]:3"]),
        ("http://a:1/v1/chat/completions,http://a:1", ["http://a:1"]),
        ("https://proxy/first/v1,https://proxy/v1/second/", ["https://proxy/first", "https://proxy/v1/second"]),
        ("http://v1", ["http://v1"]),
    ],
    ids=str,
)
def test_a_peer_is_the_base_of_the_url_that_was_pasted(given, peers):
    assert Options.parse(role="decode", prefill_peers=given).peers == peers


@pytest.mark.parametrize(
    ("given", "origins"),
    [
        ("*", ["*"]),
        ('["*"]', ["*"]),
        ("[]", []),
        ("HTTPS://Chat.Example:443/, http://localhost:3000,", ["https://chat.example", "http://localhost:3000"]),
        (' [ "http://a:80", "https://a:80" ]', ["http://a", "https://a:80"]),
        (("http://[0:0::1]:3000", "app://notes.md,null"), ["http://[::1]:3000", "app://notes.md", "null"]),
        (["https://bücher.example"], ["https://xn--bcher-kva.example"]),
    ],
    ids=str,
)
def test_origins_are_spelled_as_browsers_send_them(given, origins):
    assert ServerOptions.parse(allowed_origins=given).origins == origins


@pytest.mark.parametrize(
    ("given", "hosts"),
    [
        ('["*"]', ["*"]),
        ("LLM.Example.:8443, my_service,https://b.example/", ["llm.example", "my_service", "b.example"]),
        ("[fd00::1]:8000,fd00:0::2", ["fd00::1", "fd00::2"]),
        (["*.Example.com:443", "10.0.0.1:80"], ["*.example.com", "10.0.0.1"]),
    ],
    ids=str,
)
def test_hosts_are_names_without_ports(given, hosts):
    assert ServerOptions.parse(allowed_hosts=given).hosts == hosts


def test_a_repeated_flag_adds_to_its_list(monkeypatch):
    served = []
    monkeypatch.setattr("snugllm.server.serve.serve", lambda model, options, host, port: served.append(options))
    origins = ["--allowed-origins", '["http://a"]', "--allowed-origins", "http://b,http://c"]
    peers = ["--role", "decode", "--prefill-peers", "http://d", "--prefill-peers", "http://e"]
    app(["serve", "model", *origins, *peers], standalone_mode=False)
    (options,) = served
    assert options.engine.peers == ["http://d", "http://e"]
    assert options.origins == ["http://a", "http://b", "http://c"]
    assert options.hosts == []


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"max_model_length": 5}, "Did you mean max_model_len"),
        ({"api_keys": "a"}, "Did you mean api_key"),
        ({"engine": {}}, "no option engine"),
        ({"api_key": " "}, "The API key is empty"),
        ({"shutdown_timeout": float("nan")}, "--shutdown-timeout must be at least 0"),
        ({"max_model_len": 0}, "--max-model-len must be at least 1"),
        ({"max_num_seqs": 1.5}, "--max-num-seqs cannot be 1.5"),
        ({"dtype": "int3"}, "--dtype cannot be 'int3'"),
        ({"gpu_memory": "lots"}, "'lots' is not a size"),
        ({"gpu_memory_utilization": 95}, "at most 1"),
        ({"hf_overrides": "{"}, "--hf-overrides"),
        ({"hf_overrides": "[]"}, "--hf-overrides"),
        ({"lease_timeout": 0}, "--lease-timeout"),
        ({"prefill_peers": "http://127.0.0.1:1"}, "Add --role decode"),
        ({"role": "decode", "prefill_peers": "http://127.0.0.1:1,localhost:2"}, "cannot hold 'localhost:2'"),
        ({"role": "decode", "prefill_peers": "http://127.0.0.1:port"}, "cannot hold"),
        ({"role": "decode", "prefill_peers": "http://127.0.0.1:1/v1?key=a"}, "no query or fragment"),
        ({"role": "decode", "prefill_peers": "http://127.0.0.1:1#a"}, "no query or fragment"),
        ({"role": "decode", "prefill_peers": "http://:secret@127.0.0.1:1"}, "as the router has it"),
        ({"allowed_origins": "localhost:3000"}, "--allowed-origins cannot hold 'localhost:3000'.*scheme"),
        ({"allowed_origins": "https://a.example/chat"}, "leave out all after host and port"),
        ({"allowed_origins": "https://*.example"}, "each origin in full"),
        ({"allowed_origins": "https://a.example:70000"}, "1 to 65535"),
        ({"allowed_origins": "https://"}, "name or address"),
        ({"allowed_origins": '["https://a.example"'}, "--allowed-origins cannot be"),
        ({"allowed_origins": '["https://a.example", 1]'}, "only strings"),
        ({"allowed_origins": [1]}, "--allowed-origins cannot be"),
        ({"allowed_hosts": "a.example/v1"}, "--allowed-hosts cannot hold 'a.example/v1'"),
        ({"allowed_hosts": "10.0.0.0/8"}, "name or address"),
        ({"allowed_hosts": "a*.example"}, "name or address"),
    ],
    ids=str,
)
def test_a_bad_option_is_named(given, cause):
    with pytest.raises(BadInputError, match=cause):
        ServerOptions.parse(**given)


@pytest.mark.parametrize(
    "given",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.1},
        {"top_k": 2.5},
        {"max_tokens": 0},
        {"repetition_penalty": 0},
        {"seed": "1"},
        {"stop": ["a", ""]},
    ],
    ids=str,
)
def test_a_bad_sampling_parameter_is_named(given):
    with pytest.raises(BadInputError, match=next(iter(given))):
        SamplingParams(**given)
