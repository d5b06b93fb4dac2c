"""Qwen3-Next and Qwen3.5 in the formats that they are published in, against transformers on the decoded weights."""

import subprocess
import sys

import pytest

from snugllm import LLM
from tests.support.parity import assert_matches, exercise
from tests.support.quantised_hybrids import PATCHING_RECIPES, RECIPES, write

LIMITS = {"max_num_batched_tokens": 24, "max_num_seqs": 4, "kv_cache_tokens": 512, "skip_tokenizer_init": True}

# For each recipe, its formats, and which of its layers have the shared expert in the routed ones' stack.
EXPECTED = {
    "fp8": ({"fp8 in 128x128 blocks"}, [True, True]),
    "fp8-dense": ({"fp8 in 128x128 blocks"}, []),
    "fp8-experts-text-only": ({"fp8 in 128x128 blocks"}, [False, False]),
    "fp8-next": ({"fp8 in 128x128 blocks"}, [True, True]),
    "nvfp4-mixed": ({"fp8 per tensor", "NVFP4"}, [True, True]),
    "nvfp4-next": ({"NVFP4"}, [True, True]),
    "int4": ({"int4"}, [False, False]),
    "int4-with-routers": ({"int4"}, [True, True]),
    "gptq": ({"GPTQ int4"}, [False, False]),
    "awq": ({"AWQ int4"}, [True, True]),
}


def by_cost(name):
    """Some recipes run by default. The matrix has the rest."""
    return pytest.param(name, marks=() if name in ("fp8", "nvfp4-mixed", "int4") else pytest.mark.matrix)


def assert_loads_and_matches(name, folder, device):
    formats, stacked = EXPECTED[name]
    with LLM(folder, device=device, **LIMITS) as llm:
        assert set(llm.plan.weight_formats) == {"unquantised", *formats}
        assert [each.resident.holds_shared for each in llm.engine.runner.program.banks] == stacked
        assert_matches(folder / "decoded", "float32", *exercise(llm, [1, 40], new_tokens=2))
    if name != "int4-with-routers":  # Only a checkpoint's tensors tell that.
        with LLM(folder, device=device, load_format="dummy", **LIMITS) as from_the_config:
            assert from_the_config.plan.device.items["weights"] == llm.plan.device.items["weights"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", [by_cost(name) for name in RECIPES])
def test_a_published_format_matches(tmp_path, capsys, name, device):
    assert_loads_and_matches(name, write(RECIPES[name], tmp_path), device)
    assert "no use" not in capsys.readouterr().err


@pytest.mark.matrix
def test_awq_and_gptq_match(tmp_path):
    subprocess.run([sys.executable, "-m", "tests.support.quantised_hybrids", tmp_path, *PATCHING_RECIPES], check=True)
    for name in PATCHING_RECIPES:
        assert_loads_and_matches(name, tmp_path / name / "quantised", "cpu")
