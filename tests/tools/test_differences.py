"""The comparison of two commits names each kind of change, and passes over none."""

import pytest

from tools.comparison.differences import compare


def launch(kernel, sizes="heads=8 dim=64", **changes):
    tile = {"BLOCK": 32, "num_warps": 4}
    fields = {"backend": "triton", "kernel": kernel, "size_class": "any", "sizes": sizes, "tile": tile}
    return fields | {"shared_memory": 1024} | changes


def plan(*launches, workspace=100, warnings=()):
    ledger = {"capacity": 1000, "items": {"workspace": workspace}}
    return {"launches": list(launches), "memory": {"device": ledger}, "ranks": [ledger], "warnings": list(warnings)}


def logits(logprob, token=7):
    return {"answers": {"tokens": [[token]], "cached_tokens": [0], "logprobs": [{"7": logprob}]}}


def causes(kind, old, new):
    return {difference.cause for difference in compare(kind, old=old, new=new)}


NORM = launch("norm")
ROPE = launch("rope", "rotary=16")


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        (plan(ROPE, NORM), set()),
        (plan(launch("rms_norm"), ROPE), {"a kernel is renamed"}),
        (plan(launch("norm", "heads=8 width=64"), ROPE), {"a launch's sizes.dim is renamed sizes.width"}),
        (plan(launch("other", "pages=3"), ROPE), {"a launch by triton is added", "a launch by triton is gone"}),
        (plan(NORM, NORM, ROPE), {"a launch by triton is added"}),
        (plan(launch("norm", tile={"BLOCK": 16, "num_warps": 4}), ROPE), {"a launch's tile.BLOCK shrinks"}),
        (plan(launch("norm", shared_memory=2048), ROPE), {"a launch's shared_memory grows"}),
        (plan(NORM, ROPE, workspace=101), {"plan.memory.device.workspace grows"}),
        (plan(NORM, ROPE, warnings=["It has 1,024 tokens."]), {"warns: It has N tokens."}),
        ({"refused": "No."}, {"IS REFUSED with No."}),
    ],
)
def test_a_change_to_a_plan_has_its_cause(new, expected):
    assert causes("plans", plan(NORM, ROPE), new) == expected


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        (logits(-1.0), set()),
        (logits(-1.000001), {"log-probabilities move by rounding"}),
        (logits(-1.01), {"log-probabilities move by MORE than float32's rounding"}),
        (logits(-1.0, token=8), {"OTHER TOKENS are sampled"}),
    ],
)
def test_a_change_to_the_logits_has_its_cause(new, expected):
    assert causes("logits", logits(-1.0), new) == expected


def test_what_the_old_side_refuses_is_new_and_a_crash_on_both_sides_is_shown():
    assert causes("logits", {"refused": "No."}, logits(-1.0)) == {"is new"}
    assert causes("logits", {"crashed": "KeyError"}, {"crashed": "KeyError"}) == {"CRASHES with KeyError"}
