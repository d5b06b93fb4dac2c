"""DeepSeek-V4, GLM-5.3-Flash and Qwen3.8-Flash-Next in their published formats, against the decoded weights."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from snugllm import LLM
from snugllm.model.weights import loader
from snugllm.spec.placement import Offload
from tests.support import newest
from tests.support.drafters import drafting, first_drafts
from tests.support.offload import planning_with
from tests.support.parity import assert_matches, exercise, random_prompts
from tests.support.quantised_newest import RECIPES, save_original, write
from tests.support.writers import WRITERS, quantise

LIMITS = {"max_num_batched_tokens": 24, "max_num_seqs": 4, "kv_cache_tokens": 512, "skip_tokenizer_init": True}
OPTIONS = {"device": "cpu", **LIMITS}

# These are all the matrices but the routers and the like, the embeddings, the head and the streams' mixers.
ON_LOADING = r"^(?!.*(visual|weights_proj)).*(proj\w*|\.w(?!eight)\w+|weight_(up|down)|inject_weight)\.weight$"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", RECIPES)
def test_a_published_format_matches(tmp_path, capsys, name, device):
    folder = write(RECIPES[name], tmp_path)
    with LLM(folder, device=device, **LIMITS) as llm:
        assert set(llm.plan.weight_formats) == {"unquantised", *RECIPES[name].formats}
        assert_matches(folder / "decoded", "float32", *exercise(llm, [1, 40], new_tokens=2))
    assert "no use" not in capsys.readouterr().err
    with LLM(folder, device=device, load_format="dummy", **LIMITS) as from_the_config:
        assert from_the_config.plan.device.items["weights"] == llm.plan.device.items["weights"]


def join_shards(file):
    tensors = load_file(file)
    for first in [name for name in tensors if ".shard_0." in name]:
        pattern = re.escape(first).replace("shard_0", r"shard_\d+")
        count = sum(bool(re.fullmatch(pattern, name)) for name in tensors)
        shards = [tensors.pop(first.replace("shard_0", f"shard_{index}")) for index in range(count)]
        joined = torch.cat([shard.view(torch.uint8) for shard in shards])
        tensors[first.replace("shard_0.", "")] = joined.view(shards[0].dtype)
    save_file(tensors, file)


@pytest.mark.parametrize("name", ["qwen-fp8", "qwen-nvfp4"])
def test_a_whole_table_and_its_scales_are_read_in_pieces(tmp_path, monkeypatch, name):
    folder = write(RECIPES[name], tmp_path)
    join_shards(folder / "model.safetensors")
    read, sizes = loader._read, []

    def watch(piece, source):
        if ".ngram_embedding." in source.name:
            sizes.append(piece.size)
        return read(piece, source)

    monkeypatch.setattr(loader, "MOST_READ", 1000)
    monkeypatch.setattr(loader, "_read", watch)
    with LLM(folder, **OPTIONS) as llm:
        assert_matches(folder / "decoded", "float32", *exercise(llm, [1, 40], new_tokens=2))
    assert 0 < max(sizes) <= 1000


@pytest.mark.parametrize("name", ["v4", "glm", "qwen-fp8"])
def test_a_quantised_layer_drafts_as_the_decoded_one_with_experts_in_ram(tmp_path, name):
    folder = write(RECIPES[name], tmp_path)
    contexts = random_prompts([5, 40], vocab_size=200)
    with drafting(folder / "decoded", {"method": "mtp"}, device="cpu") as llm:
        expected = [first_drafts(llm, context) for context in contexts]
    offload = Offload(gpu_experts=1, stream_threshold=20, stream_buffer=300_000)
    with planning_with(offload), drafting(folder, {"method": "mtp"}, device="cpu") as llm:
        assert [first_drafts(llm, context) for context in contexts] == expected


@pytest.mark.parametrize("family", newest.SMALL)
def test_weights_are_quantised_on_loading(tmp_path, family):
    original = save_original(family, tmp_path / "original")
    twin = quantise(original, tmp_path / "fp8", WRITERS["fp8-channel"](), ON_LOADING) / "decoded"
    with LLM(original, quantization="fp8", **OPTIONS) as llm:
        assert_matches(twin, "float32", *exercise(llm, [1, 40], new_tokens=2))
