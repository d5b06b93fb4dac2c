import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from snugllm import LLM, BadInputError
from snugllm.engine.startup.sequence import Startup
from snugllm.spec.options import Options
from snugllm.spec.sizes import MIB
from tests.support.checkpoints import REAL_WIDTH, SMALL, save_random
from tests.support.parity import assert_matches, exercise

EXPERT = "model.layers.1.mlp.experts.6.up_proj.weight"


def load(folder, **options):
    return LLM(folder, device="cpu", skip_tokenizer_init=True, max_model_len=256, **options)


@pytest.fixture
def edit(small_moe, tmp_path):
    """Changes a copy of the checkpoint's tensors, and gives its folder."""

    def edit(change):
        folder = shutil.copytree(small_moe, tmp_path / "model")
        tensors = load_file(small_moe / "model.safetensors")
        change(tensors)
        save_file(tensors, folder / "model.safetensors")
        return folder

    return edit


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe", "mixtral", "deepseek_v3"])
@pytest.mark.parametrize("how", [{"max_shard_size": "40KB"}, {"save_original_format": False}], ids=str)
def test_other_ways_that_transformers_saves(tmp_path, family, how):
    folder = save_random(SMALL[family], tmp_path, **how)
    with load(folder) as llm:
        assert_matches(folder, "float32", *exercise(llm, [20], new_tokens=2))


def test_a_missing_tensor_is_named(edit):
    with pytest.raises(BadInputError, match=f"needs the tensor {EXPERT}, and the checkpoint lacks it"):
        load(edit(lambda tensors: tensors.pop(EXPERT)))


def test_a_wrong_shape_is_named_even_if_it_would_broadcast(edit):
    with pytest.raises(BadInputError, match=rf"{EXPERT}.* shape \[1, 50\].* calls for \[21, 50\]"):
        load(edit(lambda tensors: tensors.update({EXPERT: torch.ones(1, 50)})))


def test_a_quantised_tensor_is_never_read_as_plain(edit):
    with pytest.raises(BadInputError, match="F8_E4M3"):
        load(edit(lambda tensors: tensors.update({EXPERT: tensors[EXPERT].to(torch.float8_e4m3fn)})))


def test_an_unused_tensor_is_announced(edit, capsys):
    load(edit(lambda tensors: tensors.update({"model.extra": torch.ones(1)}))).close()
    assert "model.extra" in capsys.readouterr().err


@pytest.mark.parametrize("keep", [None, 0, 5, 100, -1], ids=["missing", "empty", "length", "header", "data"])
def test_a_missing_or_truncated_shard_is_named_before_any_load(tmp_path, capsys, keep):
    folder = save_random(SMALL["llama"], tmp_path, max_shard_size="40KB")
    shard = max(folder.glob("*.safetensors"))
    shard.unlink() if keep is None else shard.write_bytes(shard.read_bytes()[:keep])
    with pytest.raises(BadInputError, match=shard.name):
        load(folder)
    assert "Loading" not in capsys.readouterr().err


@pytest.mark.parametrize("keep", [0.3, 0.999], ids=["early", "last"])
def test_a_shard_that_is_cut_short_during_the_load_is_named(edit, keep):
    shard = edit(lambda _: None) / "model.safetensors"
    startup = Startup.checked(shard.parent, Options(device="cpu", max_model_len=256))
    os.truncate(shard, int(keep * shard.stat().st_size))
    with pytest.raises(BadInputError, match=rf"{shard.name}.*cut short"):
        startup.load()


def test_dummy_weights_need_only_the_config(tmp_path):
    SMALL["granitemoe"].save_pretrained(tmp_path)
    with pytest.raises(BadInputError, match="--load-format dummy"):
        load(tmp_path)
    with load(tmp_path, load_format="dummy") as llm:
        *_, logits = exercise(llm, [20], new_tokens=2)
    assert logits.isfinite().all()
    assert logits.std() > 0


PEAK_OF_LOADING = """
import json, re, sys
from pathlib import Path
from snugllm.spec.options import Options
from snugllm.engine.startup.sequence import Startup

def status(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

startup = Startup(sys.argv[1], Options(device="cpu", max_model_len=16))
before = status("VmRSS")
startup.load()
print(json.dumps([status("VmHWM") - before, startup.plan.device.items]))
"""


def test_loading_never_holds_a_second_copy(tmp_path):
    config = type(REAL_WIDTH["llama"])(**REAL_WIDTH["llama"].to_dict() | {"vocab_size": 999, "num_hidden_layers": 24})
    save_random(config, tmp_path)
    grown, items = json.loads(subprocess.check_output([sys.executable, "-c", PEAK_OF_LOADING, tmp_path]))
    assert items["weights"] > 300 * MIB
    assert grown < items["weights"] + items["kv_cache"] + items["loading"] + 64 * MIB
