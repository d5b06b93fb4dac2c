import json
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


@pytest.mark.parametrize(
    ("content", "cause"),
    [(CARD | {"memory_mib": 0}, "memory_mib"), (CARD | {"arch": "sm86"}, "like sm_89"), ({}, "arch"), ([], "object")],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, content, cause):
    (tmp_path / "card.json").write_text(json.dumps(content))
    with pytest.raises(BadInputError, match=rf"card\.json.*{cause}"):
        find_gpu(str(tmp_path / "card.json"))


@pytest.mark.skipif(not FACTS.exists(), reason="needs the collected facts")
def test_the_catalogue_agrees_with_the_collected_facts():
    facts = json.loads(FACTS.read_text())["gpus"]
    assert {name: (gpu.arch, gpu.shared_memory, gpu.memory // MIB, gpu.fp8) for name, gpu in known_gpus().items()} == {
        name: (fact["arch"], fact["shared_memory"], fact["memory_mib"], fact["fp8"]) for name, fact in facts.items()
    }
