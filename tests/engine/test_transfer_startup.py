import shutil
import sys

import pytest
from safetensors.torch import load_file, save_file

from snugllm.checkpoint.shards import StoredTensor, list_tensors
from snugllm.engine.startup.sequence import Startup
from snugllm.engine.transfer.identity import identify
from snugllm.spec.errors import BadInputError
from snugllm.spec.options import Options


def node_of(folder, **options):
    startup = Startup(folder, Options(**{"device": "cpu", "dtype": "float32"} | options))
    return identify(startup.plan, list_tensors(startup.source), stores={}, memories=[])


def test_a_model_is_known_by_its_architecture_and_weights_and_not_by_its_path_or_plan(small_moe, tmp_path):
    ours, copy = node_of(small_moe), shutil.copytree(small_moe, tmp_path / "copy")
    alike = node_of(copy, role="decode", tensor_parallel_size=2, max_model_len=99, kv_cache_dtype="fp8")
    assert alike.fingerprint == ours.fingerprint
    assert (alike.cache_dtype, ours.cache_dtype) == ("float8_e4m3fn", "float32")
    assert node_of(copy, hf_overrides={"rms_norm_eps": 0.5}).fingerprint != ours.fingerprint

    weights = load_file(copy / "model.safetensors")
    tuned = {name: tensor * 1.01 if "v_proj" in name else tensor.clone() for name, tensor in weights.items()}
    save_file(tuned, copy / "model.safetensors")
    assert node_of(copy).fingerprint != ours.fingerprint


def test_one_changed_projection_shows_among_thousands_of_experts(small_moe, tmp_path):
    plan = Startup(small_moe, Options(device="cpu")).plan
    (tmp_path / "shard").write_bytes(b"ab")
    base, tuned = (StoredTensor(tmp_path / "shard", "U8", (1,), offset, 1) for offset in (0, 1))
    modules = ["self_attn.q_proj", "self_attn.v_proj", *(f"mlp.experts.{expert}.up_proj" for expert in range(128))]
    stored = {f"model.layers.{layer}.{module}.weight": base for layer in range(94) for module in modules}
    changes = [{}, *({f"model.layers.{layer}.self_attn.v_proj.weight": tuned} for layer in (0, 41, 93))]
    assert len({identify(plan, stored | change, stores={}, memories=[]).fingerprint for change in changes}) == 4


def test_without_nixl_a_role_is_refused_before_anything_loads(small_moe, monkeypatch):
    monkeypatch.setitem(sys.modules, "nixl", None)
    with pytest.raises(BadInputError, match="pip install nixl"):
        Startup.checked(small_moe, Options(role="prefill"))
