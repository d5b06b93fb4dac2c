"""`snug chat` keeps a model's reasoning apart from its answer."""

import pytest

from snugllm import LLM
from snugllm.spec.messages import Update
from tests.support.templates import save_published
from tests.support.tokenisers import save_talker

ANSWERS = {
    "gptoss": "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.<|return|>",
    "qwen3_8_v2": "Hm.\n</think>\n\nYes.<|im_end|>",
}


@pytest.mark.hub
@pytest.mark.parametrize("name", ANSWERS)
def test_chat_writes_the_reasoning_to_standard_error_and_no_markers(command, monkeypatch, tmp_path, name):
    prompts = []

    def say_answer(llm, generations):
        (generation,) = generations
        prompts.append(llm._frontend.decode(generation.job.prompt))
        for token in llm._frontend.encode(ANSWERS[name]):
            generation.advance(Update(0, token, "stop" if token in generation.job.stop_token_ids else None, 0))
            yield

    monkeypatch.setattr(LLM, "_drive", say_answer)
    folder = save_published(save_talker(tmp_path), name)
    flags = ("--device", "cpu", "--max-model-len", 1024, "--max-num-seqs", 1)
    status, out, err = command("chat", folder, *flags, typed="Ready?\nSure?\n")
    assert (status, out) == (0, "Yes.\nYes.\n")
    assert err.endswith("Hm.\n\nHm.\n\n")
    assert "Yes." in prompts[1]
