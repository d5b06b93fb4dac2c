"""Deployments that failed in other engines, where a folder `../shared/data` holds them."""

import json
from pathlib import Path

import pytest

from snugllm.cli.app import app
from snugllm.planner import planner
from snugllm.spec.sizes import GIB

DATA = Path(__file__).parents[3] / "shared" / "data"
FILE = DATA / "plan-cases.json"
CASES = {case["name"]: case for case in json.loads(FILE.read_text())["cases"]} if FILE.is_file() else {}


def plan(case, capsys):
    overrides = json.dumps(case.get("overrides", {}))
    args = ["plan", str(DATA / "configs" / f"{case['config']}.json"), *case["args"], "--hf-overrides", overrides]
    assert app([*args, "--json"], standalone_mode=False) == (0 if case["fits"] else 1)
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.matrix)], ids=["memory", "kernels"])
@pytest.mark.parametrize("name", CASES)
def test_case(name, compiled, capsys, monkeypatch):
    if not compiled:
        monkeypatch.setattr(planner, "check_kernels", lambda plan: plan)
    case = CASES[name]
    made = plan(case, capsys)
    memory = made["memory"]
    assert (
        made["fits"] == case["fits"] == all(sum(each["items"].values()) <= each["capacity"] for each in memory.values())
    )
    assert case.get("mentions", "") in json.dumps(made["problems"]).lower()
    for path, (least, most) in case.get("gib", {}).items():
        ledger, line = path.split(".")
        assert least <= memory[ledger]["items"][line] / GIB <= most
    if other := case.get("less_workspace_than"):
        assert (
            memory["device"]["items"]["workspace"]
            < plan(CASES[other], capsys)["memory"]["device"]["items"]["workspace"]
        )
    if compiled:
        assert made["kernels_checked"] == bool(made["launches"]) == case.get("kernels_checked", case["fits"])
        assert all((launch["shared_memory"] or 0) <= made["gpu"]["shared_memory"] for launch in made["launches"])
