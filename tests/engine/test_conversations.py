"""Under default options, a conversation's next turn computes little more than what is new."""

import random

import pytest

from snugllm import LLM, SamplingParams
from snugllm.spec.step import PAGE_SIZE
from tests.support.checkpoints import WITH_STATES, changed, save_random
from tests.support.parity import generate
from tests.support.templates import save_published
from tests.support.tokenisers import VOCAB
from tests.support.tools import FIND_TRAIN, OSLO

TURNS = 10
SHORT = SamplingParams(max_tokens=3, ignore_eos=True)
TEMPLATES = {
    "qwen3_next": "qwen3_thinking_2507",
    "qwen3_5_moe": "qwen3_5_think",
    "gpt_oss": "gptoss",
    "gemma4": "gemma4_v10",
}


@pytest.mark.parametrize("family", WITH_STATES)
def test_each_turn_computes_its_new_tokens_the_last_answer_and_two_pages_at_most(tmp_path, family):
    """As in a chat template, each prompt ends with tokens that the next lacks. Others run in the same steps."""
    rng = random.Random(0)
    conversation = []
    last_answer = []
    with LLM(save_random(changed(family), tmp_path), device="cpu", skip_tokenizer_init=True) as llm:
        for turn in range(TURNS):
            new = rng.choices(range(200), k=rng.randint(1, 40))
            others = [rng.choices(range(200), k=25) for _ in range(2)]
            prompt = conversation + new + [200, 201, 202, 201]
            before = llm.counters.cached_tokens
            *_, answer = generate(llm, [*others, prompt], SHORT)
            computed = len(prompt) - (llm.counters.cached_tokens - before)
            assert turn == 0 or computed <= len(new) + len(last_answer) + 2 * PAGE_SIZE
            conversation += new + answer
            last_answer = answer


@pytest.mark.hub
@pytest.mark.parametrize("family", TEMPLATES)
def test_so_it_does_with_a_published_template_that_drops_reasoning_after_a_tool_loop(tmp_path, family):
    """The loop has more prompts than there are snapshots."""
    config = changed(family, vocab_size=VOCAB, max_position_embeddings=4096)
    folder = save_published(save_random(config, tmp_path), TEMPLATES[family])
    call = {"id": "a", "type": "function", "function": {"name": "find_train", "arguments": OSLO}}
    calling = {"role": "assistant", "content": "", "reasoning_content": "Look it up.", "tool_calls": [call]}
    in_loop = [calling, {"role": "tool", "tool_call_id": "a", "content": "At noon."}]
    after = [
        {"role": "assistant", "content": "Yes.", "reasoning_content": "Easy."},
        {"role": "user", "content": "Why?"},
    ]
    messages = [{"role": "user", "content": "Is there a train?"}]
    with LLM(folder, device="cpu", max_snapshots=2) as llm:

        def ask():
            return llm.chat(messages, SHORT, tools=[FIND_TRAIN], chat_template_kwargs={"enable_thinking": True})[0]

        result = ask()
        at_message = len(result.prompt_token_ids)
        for added in [after, after, in_loop, in_loop, in_loop, in_loop, after, after, after]:
            earlier = at_message if added is after else len(result.prompt_token_ids)
            messages += added
            result = ask()
            assert result.num_cached_tokens >= earlier - 2 * PAGE_SIZE
            if added is after:
                at_message = len(result.prompt_token_ids)
