"""States go from a prefill to a decode node that splits the heads between another number of ranks."""

import pytest
import torch

from tests.support.checkpoints import SMALL, WITH_STATES, save_random
from tests.support.parity import random_prompts, reference_logits
from tests.support.roles import post, prefilled, two_nodes
from tests.support.server import idle_metrics

FLAGS = ("--served-model-name", "m", "--device", "cpu", "--dtype", "float32", "--skip-tokenizer-init")
SCORED = {"model": "m", "seed": 0, "max_tokens": 12, "ignore_eos": True, "return_token_ids": True, "logprobs": 0}


@pytest.mark.matrix
@pytest.mark.parametrize("ranks", [("2", "3"), ("3", "1")], ids="-to-".join)
@pytest.mark.parametrize("family", [*WITH_STATES, "glm_moe_dsa"])
def test_decode_goes_on_as_transformers_would(tmp_path, family, ranks):
    folder = save_random(SMALL[family], tmp_path)
    prompts = random_prompts([150, 33], vocab_size=200)
    with two_nodes(folder, *FLAGS, prefill=("--tp", ranks[0]), decode=("--tp", ranks[1])) as (prefill, decode):
        choices = post(decode, prefilled(prefill, SCORED | {"prompt": prompts})).raise_for_status().json()["choices"]
        pulled = 144 + 32 if family in WITH_STATES else 149 + 32  # States come from a page's boundary.
        assert idle_metrics(decode.url)["external_prefix_cache_hits_total"] == pulled

    answers = [choice["token_ids"] for choice in choices]
    logprobs = reference_logits(folder, torch.float32, prompts, answers).log_softmax(-1)
    expected = logprobs.gather(1, torch.tensor(answers).view(-1, 1)).flatten()
    scores = [score for choice in choices for score in choice["logprobs"]["token_logprobs"]]
    assert scores == pytest.approx(expected.tolist(), abs=1e-4)
