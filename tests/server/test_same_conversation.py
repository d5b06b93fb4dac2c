"""A random conversation is spelt in each of the three APIs, which must agree on its prompt and on its answer."""

import json
import random
from typing import NamedTuple

import pytest

from tests.support.responses import respond, text_in
from tests.support.tools import TOOLS, for_anthropic, for_responses

WORDS = ["Oslo", "train", "ø", "🚆", '"noon"', "a\nb", "{", "\\", "2", "<|end|>"]


class Turn(NamedTuple):
    question: str  # empty where the model goes on after results
    reasoning: str
    text: str
    calls: list  # of ids, arguments and results


def words(rng, *, chance=1.0, among=WORDS):
    return " ".join(rng.choices(among, k=rng.randint(1, 4))) if rng.random() < chance else ""


def random_turns(rng):
    turns = []
    for number in range(rng.randrange(5)):
        calls = [(f"call_{number}_{each}", {"to": words(rng)}, words(rng)) for each in range(rng.randrange(3))]
        question = words(rng, chance=0.3 if turns and turns[-1].calls else 1)
        turns.append(Turn(question, words(rng, chance=0.5), words(rng, chance=0.5 if calls else 1), calls))
    return turns


def as_chat(system, turns, last):
    messages = [{"role": "system", "content": system}] * bool(system)
    for question, reasoning, text, calls in turns:
        made = [{"id": id_, "function": {"name": "find_train", "arguments": json.dumps(to)}} for id_, to, _ in calls]
        messages += [{"role": "user", "content": question}] * bool(question)
        messages.append({"role": "assistant", "reasoning": reasoning or None, "content": text, "tool_calls": made})
        messages += [{"role": "tool", "tool_call_id": id_, "content": result} for id_, _, result in calls]
    return {"messages": messages + [{"role": "user", "content": last}] * bool(last), "tools": TOOLS}


def as_messages(system, turns, last):
    messages = []
    asked = []
    for question, reasoning, text, calls in turns:
        said = [{"type": "thinking", "thinking": reasoning, "signature": "a"}] * bool(reasoning)
        said += [{"type": "text", "text": text}] * bool(text)
        said += [{"type": "tool_use", "id": id_, "name": "find_train", "input": to} for id_, to, _ in calls]
        messages.append({"role": "user", "content": asked + [{"type": "text", "text": question}] * bool(question)})
        messages.append({"role": "assistant", "content": said})
        asked = [{"type": "tool_result", "tool_use_id": id_, "content": result} for id_, _, result in calls]
    messages.append({"role": "user", "content": asked + [{"type": "text", "text": last}] * bool(last)})
    return {"system": system or None, "messages": messages, "tools": for_anthropic(TOOLS)}


def as_responses(system, turns, last):
    items = []
    for question, reasoning, text, calls in turns:
        items += [{"role": "user", "content": [{"type": "input_text", "text": question}]}] * bool(question)
        items += [{"type": "reasoning", "content": [{"type": "reasoning_text", "text": reasoning}]}] * bool(reasoning)
        items += [{"role": "assistant", "content": [{"type": "output_text", "text": text}]}] * bool(text)
        for id_, to, _ in calls:
            items.append({"type": "function_call", "call_id": id_, "name": "find_train", "arguments": json.dumps(to)})
        items += [{"type": "function_call_output", "call_id": id_, "output": result} for id_, _, result in calls[::-1]]
    items += [{"role": "user", "content": last}] * bool(last)
    return {"instructions": system, "input": items, "tools": for_responses(TOOLS)}


def random_answer(rng, *, thinks):
    plain = WORDS[:-1]
    parts = [words(rng, among=plain) + "</think>"] * thinks
    for _ in range(rng.randrange(4)):
        call = {"name": "find_train", "arguments": {"to": words(rng, among=plain)}}
        parts.append(rng.choice([words(rng, among=plain), f"<tool_call>{json.dumps(call)}</tool_call>"]))
    return "".join(parts)


def chat_streamed(http, request):
    """Return the reasoning, the text and the arguments that a chat's stream adds up to."""
    lines = http.post("/v1/chat/completions", json=request | {"stream": True}).text.split("\n")
    deltas = [json.loads(line[6:])["choices"][0]["delta"] for line in lines if line.startswith("data: {")]
    arguments = [call["function"]["arguments"] for delta in deltas for call in delta.get("tool_calls", ())]
    return [*("".join(delta.get(key, "") for delta in deltas) for key in ("reasoning", "content")), "".join(arguments)]


def messages_streamed(http, request):
    lines = http.post("/v1/messages", json=request | {"stream": True}).text.split("\n")
    deltas = [json.loads(line[6:]).get("delta", {}) for line in lines if line.startswith("data: {")]
    return ["".join(delta.get(key, "") for delta in deltas) for key in ("thinking", "text", "partial_json")]


@pytest.mark.parametrize("seed", range(40))
def test_the_apis_agree_on_the_prompt_and_their_streams_add_up_to_the_whole_reply(scripted, seed):
    rng = random.Random(seed)
    turns = random_turns(rng)
    conversation = (words(rng, chance=0.5), turns, words(rng, chance=0.5 if turns and turns[-1].calls else 1))
    thinks = rng.random() < 0.5
    common = {"enable_thinking": thinks, "max_tokens": rng.choice([rng.randint(1, 40), 999])}
    scripted.say(random_answer(rng, thinks=thinks))

    output = respond(scripted.http, as_responses(*conversation) | common)["output"]
    kinds = ("reasoning", "message", "function_call")
    whole = ["".join(text_in(item) for item in output if item["type"] == kind) for kind in kinds]
    assert chat_streamed(scripted.http, as_chat(*conversation) | common) == whole
    assert messages_streamed(scripted.http, as_messages(*conversation) | common) == whole
    of_responses, of_chat, of_messages = (job.prompt for job in scripted.engine.jobs[-3:])
    assert of_responses == of_chat == of_messages
