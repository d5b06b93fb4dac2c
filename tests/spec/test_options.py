import pytest
import torch

from snugllm import BadInputError, SamplingParams
from snugllm.spec.options import Options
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
    ("given", "cause"),
    [
        ({"max_model_length": 5}, "Did you mean max_model_len"),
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
    ],
    ids=str,
)
def test_a_bad_option_is_named(given, cause):
    with pytest.raises(BadInputError, match=cause):
        Options.parse(**given)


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
