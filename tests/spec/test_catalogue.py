import json
import re
from pathlib import Path

import pytest

from snugllm import BadInputError
from snugllm.spec.catalogue import find_gpu, known_gpus
from snugllm.spec.sizes import MIB

CARD = {"arch": "sm_86", "shared_memory": 101376, "memory_mib": 12000, "multiprocessors": 28}
FACTS = Path(__file__).parents[3] / "shared" / "data" / "gpus.json"


@pytest.mark.parametrize("name", ["rtx-4090", "RTX 4090", "rtx4090", "NVIDIA GeForce RTX_4090", "4090"])
def test_names_are_read_as_people_type_them(name):
    assert find_gpu(name).name == "rtx-4090"


@pytest.mark.parametrize(
    ("name", "nearest"), [("rtx-4009", "rtx-4090"), ("A100", "a100-40gb or a100-80gb"), ("", "gpus")]
)
def test_a_misspelt_name_gets_the_nearest(name, nearest):
    with pytest.raises(BadInputError, match=nearest):
        find_gpu(name)


def test_a_file_describes_another_card(tmp_path):
    (tmp_path / "card.json").write_text(json.dumps(CARD | {"note": "mine"}), encoding="utf-8-sig")
    (tmp_path / "card.toml").write_text("\r\n".join(f"{name} = {value!r}" for name, value in CARD.items()))
    gpu = find_gpu(str(tmp_path / "card.json"))
    assert gpu == find_gpu(str(tmp_path / "card.toml"))
    assert (gpu.name, gpu.memory, gpu.fp8, gpu.bandwidth) == ("card", 12000 * MIB, None, None)


@pytest.fixture
def card(tmp_path):
    """Reads a JSON file that holds these fields, or this text."""

    def read(content, encoding="utf-8", name="card.json"):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding=encoding)
        return find_gpu(str(tmp_path / name))

    return read


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({}, "arch"),
        ([], "object"),
        ("// mine\n" + json.dumps(CARD), "not valid JSON.*line 1"),
        (CARD | {"unified_memory": True}, "'unified_memory' is not a key.*mean 'unified'"),
        (CARD | {"bandwith_gb_s": 360}, "'bandwith_gb_s' is not a key.*mean 'bandwidth_gb_s'"),
        (CARD | {"Unified": True}, "mean 'unified'"),
        ({"arch": "sm_86", "memory_gb": 12}, "'memory_gb' is not a key.*mean 'memory_mib'"),
        (CARD | {"tdp": 170}, "'tdp' is not a key.*The keys are arch, shared_memory"),
        (CARD | {"memory_mib": 0}, "memory_mib"),
        (CARD | {"memory_mib": 12}, "memory_mib is 12.*MiB"),
        (CARD | {"memory_mib": 12_000_000}, "memory_mib is 12000000.*MiB"),
        (CARD | {"memory_mib": "12 GiB"}, "memory_mib"),
        (CARD | {"shared_memory": 99}, "shared_memory is 99.*bytes"),
        (CARD | {"multiprocessors": 3584}, "multiprocessors is 3584.*not cores"),
        (CARD | {"multiprocessors": True}, "multiprocessors"),
        (CARD | {"bandwidth_gb_s": 3.35}, "bandwidth_gb_s is 3.35.*GB/s"),
        (CARD | {"bandwidth_gb_s": float("nan")}, "bandwidth_gb_s"),
        (CARD | {"unified": "maybe"}, "unified"),
        (CARD | {"fp8": "e4m3fn"}, "sm_86 has none"),
        (json.dumps(CARD)[:-1] + ', "memory_mib": 24000}', "'memory_mib' twice"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(card, content, cause):
    with pytest.raises(BadInputError, match=rf"card\.json.*{cause}"):
        card(content)


def test_a_misspelt_key_in_toml_is_refused(card):
    text = "\n".join(f"{name} = {value!r}" for name, value in (CARD | {"bandwith_gb_s": 360}).items())
    with pytest.raises(BadInputError, match="bandwith_gb_s"):
        card(text, name="card.toml")


def test_a_file_is_read_as_it_is_saved_and_typed(card):
    clean = card(CARD)
    assert card(CARD, encoding="utf-16") == clean
    assert card(CARD | {"memory_mib": "12000", "multiprocessors": 28.0, "unified": "false"}) == clean


@pytest.mark.parametrize(
    ("arch", "spellings"),
    [
        ("sm_86", ["8.6", 8.6, "86", 86, "SM_86", "sm86", " sm-86 ", "sm_8.6", "compute_86", "CC 8.6", [8, 6]]),
        ("sm_90", ["sm_90a", "9.0", 9.0, "9.0a", "9.0+PTX", "(9, 0)"]),
        ("sm_120", ["12.0", 12.0, "120", "sm_120f"]),
        ("gfx942", ["GFX942", "gfx942:sramecc+:xnack-", "gfx_942", "amdgcn-amd-amdhsa--gfx942"]),
        ("gfx90a", ["gfx90a:xnack-"]),
        ("gfx1100", ["gfx1100"]),
    ],
)
def test_an_architecture_is_read_as_tools_print_it(card, arch, spellings):
    assert [card(CARD | {"arch": spelling}).arch for spelling in spellings] == [arch] * len(spellings)


@pytest.mark.parametrize(
    "arch",
    [
        *("", 9, "12", "942", "8.6.0", "sm_8", "sm_86x", "gfx9", "ms_86", "gxf942"),
        *("12.8", "sm_99", "sm_85", "gfx999"),
        *("Ampere", "Ada Lovelace", "CDNA3", "RTX 3060", "H100", "GA106", "MI300X", "cuda"),
    ],
)
def test_a_card_that_triton_may_have_is_never_taken_for_one_that_it_lacks(card, arch):
    with pytest.raises(BadInputError, match=rf"{re.escape(str(arch))}.*like sm_89"):
        card(CARD | {"arch": arch})


@pytest.mark.parametrize("arch", ["Ascend A2", "Ascend 910B", "910B", "Gaudi3", "Intel Xe2", "TPU v5e", "Apple M4"])
def test_another_makers_architecture_is_kept(card, arch):
    gpu = card(CARD | {"arch": arch})
    assert (gpu.arch, gpu.has_triton) == (arch, False)


def test_the_catalogue_has_the_lowest_public_totals():
    totals = {name: find_gpu(name).memory // MIB for name in ("dgx-spark", "l40s", "rtx-4080")}
    assert totals == {"dgx-spark": 122502, "l40s": 45467, "rtx-4080": 15944}


@pytest.mark.skipif(not FACTS.exists(), reason="needs the collected facts")
def test_the_catalogue_agrees_with_the_collected_facts(card):
    """Their totals are typical ones, and the catalogue's are the lowest."""
    facts = json.loads(FACTS.read_text())["gpus"]
    assert facts.keys() == known_gpus().keys()
    for name, fact in facts.items():
        gpu = known_gpus()[name]
        assert (gpu.arch, gpu.shared_memory, gpu.fp8) == (fact["arch"], fact["shared_memory"], fact["fp8"])
        assert 0.98 * fact["memory_mib"] <= gpu.memory // MIB <= fact["memory_mib"]
        assert card(fact).memory == fact["memory_mib"] * MIB
