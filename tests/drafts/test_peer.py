"""A wrong drafter only costs speed, so its drafts are compared with those that vLLM gave on the same checkpoints.

benchmarks/peers/vllm_drafts.py recorded them on a GPU, in 16 bits.
"""

import json
from pathlib import Path

import pytest

from tests.support.drafters import drafting, first_drafts
from tests.support.peer_drafters import save_case

_LINES = (Path(__file__).parents[1] / "data" / "drafts-vllm.jsonl").read_bytes().splitlines()
RECORDS = {record["case"]: record for record in map(json.loads, _LINES)}
NEAR_TIE = {"float16": 0.02, "bfloat16": 0.1}  # between two logits, whose deviation is about 1


@pytest.mark.parametrize("case", RECORDS)
def test_drafts_are_vllms_up_to_a_near_tie(case, tmp_path):
    record = RECORDS[case]
    equal = 0
    with drafting(tmp_path, save_case(case, tmp_path), device="cpu", enable_prefix_caching=False) as llm:
        for context, theirs, gaps in record["rows"]:
            for ours, token, gap in zip(first_drafts(llm, context), theirs, gaps, strict=True):
                if ours != token:
                    assert gap < NEAR_TIE[record["dtype"]]
                    break
                equal += 1
    print(f"{case}: {equal} of {3 * len(record['rows'])} drafts are equal")
    assert equal >= 0.85 * 3 * len(record["rows"])
