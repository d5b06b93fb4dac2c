"""On the real engine, a state takes in each of its request's tokens once, whatever happens to the request."""

import random
from collections import defaultdict

import pytest
import torch

from snugllm import LLM, SamplingParams, StructuredOutputsParams
from tests.support.checkpoints import SMALL, WITH_STATES, changed, save_random
from tests.support.parity import DEVICES, assert_matches, random_prompts, serve_random_traffic
from tests.support.ranks import launcher
from tests.support.tokenisers import VOCAB, save_tokeniser

DIGITS = StructuredOutputsParams(regex=r"\d{40}")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", [*WITH_STATES, "glm_moe_dsa"])
def test_shared_prefixes_cancellations_and_preemptions_match_transformers(tmp_path, family, device):
    limits = {"kv_cache_tokens": 128, "max_num_batched_tokens": 40, "max_num_seqs": 3, "max_snapshots": 3}
    with LLM(save_random(SMALL[family], tmp_path), skip_tokenizer_init=True, **limits, **device) as llm:
        run = serve_random_traffic(llm, random.Random(1))
        assert llm.counters.preemptions > 0
        assert llm.counters.cached_tokens > 0
        assert llm.engine.scheduler.load.held_pages == 0
        llm.engine.scheduler.cache.check()  # With no request left, it finds any slot or snapshot that is held.
    assert_matches(tmp_path, "float32", *run)


def assert_late_masks_change_nothing(llm, folder):
    """Each mask is late at the first asking. The request beside it has none."""
    grammars = llm.engine.grammars
    collect = grammars.collect
    asked = set()

    def late_at_first(requests, drafts, device_is_busy):
        ready = collect(requests & asked, drafts, device_is_busy)
        asked.update(requests)
        asked.difference_update(ready)
        return ready

    grammars.collect = late_at_first
    prompts = random_prompts([30, 5, 1], vocab_size=200)
    constrained = SamplingParams(seed=0, max_tokens=8, logprobs=0, frequency_penalty=1, structured_outputs=DIGITS)
    params = [constrained, SamplingParams(seed=1, max_tokens=12, logprobs=0, ignore_eos=True), constrained]
    rows = defaultdict(list)
    with llm.watch_logits(lambda request_id, position, logits: rows[request_id].append(logits)):
        results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params)
    outputs = [result.outputs[0] for result in results]
    assert outputs[0].text.isdigit()
    logits = torch.stack([row for output in outputs for row in rows[output.request_id]])
    assert_matches(folder, "float32", prompts, [output.token_ids for output in outputs], logits)

    scored = [
        (token, place) for output in outputs for token, place in zip(output.token_ids, output.logprobs, strict=True)
    ]
    expected = [float(row[token]) for row, (token, _) in zip(logits.log_softmax(-1), scored, strict=True)]
    assert [place[token].logprob for token, place in scored] == pytest.approx(expected, abs=1e-4)


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    return save_tokeniser(save_random(changed("qwen3_5_moe", vocab_size=VOCAB), tmp_path_factory.mktemp("talker")))


@pytest.mark.parametrize("device", DEVICES)
def test_late_masks_match_transformers(talker, device):
    with LLM(talker, max_model_len=128, max_num_seqs=4, **device) as llm:
        assert_late_masks_change_nothing(llm, talker)


@pytest.mark.matrix
def test_ranks_stay_in_step_when_masks_are_late(talker):
    with launcher(most_ranks=2) as load, load(talker, 2, device="cpu", max_model_len=128) as llm:
        assert_late_masks_change_nothing(llm, talker)
