"""FlashInfer and cuDNN, as the layers and the engine use them."""

from functools import partial

import pytest
import torch

from snugllm import LLM, SamplingParams
from snugllm.model.libraries import flashinfer
from tests.support.batches import built
from tests.support.checkpoints import REAL_WIDTH, save_random
from tests.support.grouped import grouped_error
from tests.support.latent import DEEPSEEK, latent_error
from tests.support.operations import planned_launcher
from tests.support.parity import assert_matches, exercise, generate, generate_beside_failure, random_prompts

pytestmark = pytest.mark.gpu

installed = pytest.mark.skipif(flashinfer.absence() is not None, reason="needs the extra flashinfer")
hopper = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper"
)
both_phases = partial(built, decode="flashinfer", prefill="flashinfer")
each_library = pytest.mark.parametrize(
    "libraries",
    [
        pytest.param(both_phases(hopper=True), marks=[installed, hopper], id="fa3"),
        pytest.param(both_phases(hopper=False), marks=installed, id="fa2"),
        pytest.param(built(prefill="cudnn"), id="cudnn"),
    ],
)
each_step = pytest.mark.parametrize(
    "spans",
    [
        [(2212, 1), (0, 1), (9000, 1), (15, 1), (16, 1), (2212, 5), (0, 300), (0, 1024), (2212, 1100)],
        [(30000, 1)],
        [(20000, 17)],
        [(100, 1), (0, 300), (0, 1024)],
        [(i, 1) for i in range(250)] + [(0, 16), (0, 2100)],
    ],
    ids=["mixed", "one-decode", "long-prefix", "nothing-cached", "many-spans"],
)


@pytest.fixture
def run():
    torch.manual_seed(0)
    with torch.device("cuda"):
        yield planned_launcher().run


@each_library
@each_step
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(32, 4, 128), (12, 1, 128), (16, 2, 256)])
def test_grouped_attention_agrees_with_its_definition(run, libraries, spans, heads, kv_heads, head_dim):
    assert grouped_error(run, torch.bfloat16, heads, kv_heads, head_dim, spans, libraries) < 1e-2


@each_library
@each_step
@pytest.mark.parametrize("heads", [12, 128])
def test_latent_attention_agrees_with_its_definition(run, libraries, spans, heads):
    assert latent_error(run, torch.bfloat16, heads, DEEPSEEK, spans, chunk_pages=64, libraries=libraries) < 1e-2


@pytest.mark.parametrize("backend", ["triton", pytest.param("flashinfer", marks=installed), "cudnn"])
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v2"])
def test_each_backend_matches_transformers(tmp_path, family, backend):
    folder = save_random(REAL_WIDTH[family], tmp_path, device="cuda", dtype=torch.bfloat16)
    options = {"max_num_batched_tokens": 2048, "max_num_seqs": 8, "kv_cache_tokens": 8192}
    with LLM(folder, skip_tokenizer_init=True, attention_backend=backend, **options) as llm:
        assert llm.plan.attention["prefill"].name == backend
        run = exercise(llm, [1, 2, 17, 33, 130, 1100, 3300], new_tokens=24)
        assert llm.engine.runner.replays >= 48
    assert_matches(folder, "bfloat16", *run, device="cuda")


def dummy(folder, family, backend):
    REAL_WIDTH[family].save_pretrained(folder)
    options = {"max_num_batched_tokens": 4096, "max_num_seqs": 32, "kv_cache_tokens": 8192, "max_model_len": 4096}
    return LLM(folder, load_format="dummy", skip_tokenizer_init=True, attention_backend=backend, **options)


@installed
def test_short_spans_beyond_what_the_library_takes_stay_within_the_plan(tmp_path):
    with dummy(tmp_path, "deepseek_v3", "flashinfer") as llm:
        for count in (16, 17, 20, 21, 32):
            answers = generate(llm, random_prompts([16] * count, 1000, seed=count), SamplingParams(max_tokens=1))
            assert [len(answer) for answer in answers] == [1] * count


@pytest.mark.parametrize("backend", ["triton", pytest.param("flashinfer", marks=installed), "cudnn"])
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v2"])
def test_a_prompt_of_nans_harms_none_of_its_steps_others(tmp_path, family, backend):
    poison = 1000
    params = SamplingParams(max_tokens=4, ignore_eos=True, logit_bias={poison: -100})
    with dummy(tmp_path, family, backend) as llm:
        with torch.inference_mode():
            llm.engine.runner.program.decoder.vocabulary.embedding.table.values[poison] = torch.inf
        for seed, lengths in enumerate([(333, 1100), (20, 70), (5, 9)]):
            others = random_prompts(lengths, poison, seed)
            answers = generate_beside_failure(llm, [poison] * (lengths[0] + 3), others, params)
            assert [len(answer) for answer in answers] == [4, 4]
