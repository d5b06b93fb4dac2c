"""A budget closes reasoning in every dialect. The model is a script, which goes on to its answer once it is cut off."""

import pytest

from snugllm import SamplingParams
from snugllm.engine.restrictions.thinking import ReasoningTracker
from snugllm.spec.messages import Update
from snugllm.text.chat import ChatPrompt
from snugllm.text.dialects import harmony
from snugllm.text.dialects.form import ChannelForm, TagForm
from snugllm.text.dialects.syntaxes import THOUGHT_CHANNEL, TOOL_SYNTAXES
from snugllm.text.pieces import Answer
from tests.support.answers import USE
from tests.support.tokenisers import MARKERS, frontend_of, save_tokeniser

ANALYSIS = "<|channel|>analysis<|message|>"
NEXT = "<|end|><|start|>assistant"
FINAL = f"{NEXT}<|channel|>final<|message|>"
CALL = '<tool_call>{"name": "find_train", "arguments": {"to": "Oslo"}}</tool_call>'


@pytest.fixture(scope="module")
def frontend(tmp_path_factory):
    markers = [*MARKERS, *THOUGHT_CHANNEL.markers, harmony.CHANNEL, harmony.MESSAGE, harmony.CONSTRAIN]
    return frontend_of(save_tokeniser(tmp_path_factory.mktemp("thinking"), markers=list(dict.fromkeys(markers))))


def write(frontend, form, budget, wanted, then=""):
    """Return the tokens of `wanted`, or else those up to the budget, a closing and `then`; and their generation."""
    [generation] = frontend.start(ChatPrompt([1], form), SamplingParams(thinking_token_budget=budget))
    reasoning = ReasoningTracker(generation.job.restrictions.thinking, frontend.grammar_tokenizer)
    script = frontend.encode(wanted)
    tokens = []
    while script:
        was_foreseen = reasoning.may_be_due(unseen=1)  # The engine asks before it has seen the last token.
        reasoning.read(tokens)
        due = reasoning.due_tokens()
        if due:
            assert was_foreseen
            script = frontend.encode(then)
        tokens.append(min(due) if due else script.pop(0))
    return tokens, generation


@pytest.mark.parametrize(
    ("form", "wanted", "expected"),
    [
        (TagForm("possible"), "\n<think>xxxxxx", "\n<think>xxx</think>Z"),
        (TagForm("possible"), "x<think>xxxxxx", None),
        (TagForm("open"), "xx</think>xxxx<think>xxxx", None),
        (TagForm("open", TOOL_SYNTAXES["hermes"], USE), f"x{CALL}", None),
        (TagForm("possible", thoughts=THOUGHT_CHANNEL), "<|channel>xxxxxx", "<|channel>xxx<channel|>Z"),
        (ChannelForm(), f"{ANALYSIS}xxxxxx", f"{ANALYSIS}xxx{FINAL}Z"),
        (ChannelForm(), f"{ANALYSIS}x{NEXT}{ANALYSIS}xxxxx", f"{ANALYSIS}x{NEXT}{ANALYSIS}x{FINAL}Z"),
        (ChannelForm(), f"{ANALYSIS}x{FINAL}xxxxxx", None),
        (ChannelForm(USE), ' to=functions.find_train<|channel|>analysis<|message|>{"to": "xxxxxx"}', None),
    ],
)
def test_only_reasoning_is_counted_and_closed(frontend, form, wanted, expected):
    tokens, _ = write(frontend, form, 3, wanted, then="Z")
    assert frontend.decode(tokens) == (expected or wanted)


def test_harmony_may_call_a_tool_after_its_budget(frontend):
    [generation] = frontend.start(ChatPrompt([1], ChannelForm(USE)), SamplingParams(thinking_token_budget=1))
    reasoning = ReasoningTracker(generation.job.restrictions.thinking, frontend.grammar_tokenizer)
    reasoning.read(frontend.encode(f"{ANALYSIS}x{NEXT}<|channel|>"))
    assert reasoning.due_tokens() == {frontend.encode(channel)[0] for channel in ("final", "commentary")}


def test_a_closing_inside_a_code_fence_ends_the_reasoning(frontend):
    budget = len(frontend.encode("```\nx"))
    tokens, generation = write(frontend, TagForm("open"), budget, "```\nxxxx", then="Run\n```\nls\n```\nnow")
    for count, token in enumerate(tokens, start=1):
        generation.advance(Update(0, token, "length" if count == len(tokens) else None, 0))
    assert Answer.of(generation.pieces).message()["content"] == "Run\n```\nls\n```\nnow"
