"""A prefill and a decode engine in this process, with real NIXL between them, give transformers' logits."""

from contextlib import closing
from queue import SimpleQueue

import pytest
import torch
from msgspec.structs import replace

from snugllm.engine.startup.sequence import Startup
from snugllm.server.handover.peer import require_alike
from snugllm.spec.handover import Release, RemotePrefix, Settle
from snugllm.spec.messages import Job
from snugllm.spec.options import Options
from snugllm.spec.sampling import Sampling
from snugllm.spec.step import PAGE_SIZE
from tests.support import newest
from tests.support.checkpoints import SMALL, WITH_STATES, save_random
from tests.support.drafters import FEW_WORDS, draft_in_turn, save_pair
from tests.support.parity import assert_matches, random_prompts

LIMITS = {"dtype": "float32", "max_model_len": 256, "max_num_seqs": 2, "max_num_batched_tokens": 64}
DEVICES = [
    pytest.param({"device": "cpu"}, id="cpu"),
    pytest.param({"device": "cuda", "gpu_memory": "8GiB"}, id="gpu", marks=pytest.mark.gpu),
]


class RoleNode:
    """This is an engine in one role, with the messages that its server would get."""

    def __init__(self, folder, **options):
        self.messages = SimpleQueue()
        startup = Startup.checked(folder, Options.parse(**LIMITS, **options))
        self.limits = startup.plan.limits
        self.engine, self.node = startup.load_role(lambda: None, self.messages.put)

    def submit(self, message):
        """Step until the engine needs another message, and return the tokens that it gave."""
        self.engine.submit(message)
        tokens = []
        while not self.engine.idle:
            tokens += [update.token for update in self.engine.step()]
        return tokens

    def close(self):
        self.engine.close()


def answer(prefill, decode, job):
    prefill.submit(replace(job, max_tokens=1, lease="lease"))
    leased = prefill.messages.get_nowait()
    source = RemotePrefix(peer=0, memories=prefill.node.memories, lease=leased.lease, prefix=leased.prefix)
    assert decode.submit(replace(job, source=source)) == []
    assert decode.messages.get(timeout=60).error is None
    prefill.submit(Release(leased.lease))
    return decode.submit(Settle(job.request_id, intact=True))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["mixtral_window", "qwen3_window", "minimax_m2", "glm_moe_dsa", *WITH_STATES])
def test_decode_goes_on_from_what_it_pulled_as_transformers_would(family, device, tmp_path):
    folder = save_random(SMALL[family], tmp_path)
    prompts = random_prompts([5, 33, 150], vocab_size=200)
    prompts.append([*prompts[-1][:100], 1, 2, 3, *prompts[1]])  # Decode has its first pages, but no snapshot of them.
    prompts.append(prompts[-1])
    rows = []
    with (
        closing(RoleNode(folder, role="prefill", **device)) as prefill,
        closing(RoleNode(folder, role="decode", prefill_peers="http://127.0.0.1:1", **device)) as decode,
    ):
        require_alike(decode.node, prefill.node, "prefill")
        decode.engine.runner.on_logits = lambda request_id, position, logits: rows.append(logits.cpu())
        answers = [answer(prefill, decode, Job(i, prompt, 20, Sampling(seed=i))) for i, prompt in enumerate(prompts)]
        assert prefill.engine.scheduler.load.held_pages == 0
    assert_matches(folder, "float32", prompts, answers, torch.stack(rows))

    counters = decode.engine.scheduler.counters
    tails = [(len(prompt) - 1) % PAGE_SIZE + 1 if decode.limits.has_states else 1 for prompt in prompts]
    assert counters.prompt_tokens - counters.cached_tokens - counters.pulled_tokens == sum(tails)
    assert counters.cached_tokens == 96 + 128


@pytest.mark.parametrize(
    ("method", "family"), [("ngram", "gpt_oss"), *(("mtp", family) for family in ("qwen3_5_moe", *newest.SMALL))]
)
def test_a_decode_node_drafts(method, family, tmp_path):
    """A drafter with weights has stores, which the prefill node must fill."""
    drafter = {"speculative_config": save_pair(method, family, tmp_path)}
    prompts = random_prompts([5, 33, 70], FEW_WORDS)
    jobs = [Job(i, prompt, 30, Sampling(temperature=3, seed=i)) for i, prompt in enumerate(prompts)]
    with (
        closing(RoleNode(tmp_path, role="prefill", device="cpu", **drafter if method == "mtp" else {})) as prefill,
        closing(
            RoleNode(tmp_path, role="decode", prefill_peers="http://127.0.0.1:1", device="cpu", **drafter)
        ) as decode,
    ):
        require_alike(decode.node, prefill.node, "prefill")
        draft_in_turn(decode.engine.scheduler, decode.limits)
        assert [answer(prefill, decode, job) for job in jobs] == [prefill.submit(job) for job in jobs]
    assert decode.engine.scheduler.counters.pulled_tokens > 0
    assert decode.engine.scheduler.counters.accepted_tokens > 0
