"""The routes, through OpenAI's own client."""

from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import Literal

import httpx
import openai
import pydantic
import pytest

from tests.support.checkpoints import GRANITE, SMOLLM2, greedy_cases
from tests.support.server import idle_metrics, serving
from tests.support.tools import TOOLS

pytestmark = pytest.mark.hub

CASES = greedy_cases(SMOLLM2)
CHAT = {"model": "smol", "messages": CASES[0]["messages"], "temperature": 0, "max_tokens": 32}


@pytest.fixture(scope="module")
def server():
    flags = ("--device", "cpu", "--dtype", "float32", "--max-model-len", "256", "--served-model-name", "smol")
    with serving(SMOLLM2, *flags) as running:
        yield running


def streamed_text(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


def test_granite_answers_with_default_options():
    with serving(GRANITE) as granite:
        messages = [{"role": "user", "content": "What is the capital of France? Answer in one word."}]
        choice = granite.client.chat.completions.create(model=GRANITE, messages=messages, temperature=0).choices[0]
    assert "Paris" in choice.message.content
    assert "<|" not in choice.message.content
    assert choice.finish_reason == "stop"


def test_health_and_models(server):
    assert httpx.get(f"{server.url}/health").status_code == 200
    assert httpx.get(f"{server.url}/health_generate").status_code == 200
    assert [model.id for model in server.client.models.list()] == ["smol"]
    assert server.client.models.retrieve("smol").max_model_len == 256


def test_chat_whole_and_streamed(server):
    reply = server.client.chat.completions.create(**CHAT)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (CASES[0]["text"], "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (34, 32, 66)

    chunks = list(server.client.chat.completions.create(**CHAT, stream=True, stream_options={"include_usage": True}))
    assert streamed_text(chunks) == CASES[0]["text"]
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks[-3:-1]] == [None, "length"]
    assert chunks[-1].usage.prompt_tokens_details.cached_tokens == 32


def test_a_stop_string_never_shows(server):
    request = CHAT | {"stop": "hon func"}
    choice = server.client.chat.completions.create(**request).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("Here's a Pyt", "stop")
    assert streamed_text(server.client.chat.completions.create(**request, stream=True)) == "Here's a Pyt"


def test_streaming_keeps_characters_whole(server):
    request = {"model": "smol", "prompt": "日本語🙂" * 6, "temperature": 0, "max_tokens": 14}
    pieces = [chunk.choices[0].text for chunk in server.client.completions.create(**request, stream=True)]
    assert "".join(pieces) == server.client.completions.create(**request).choices[0].text
    assert 0 < len("".join(pieces)) < 14  # so characters took several tokens
    assert "\N{REPLACEMENT CHARACTER}" not in "".join(pieces[:-1])


def test_completions_take_text_or_token_ids_one_or_many(server):
    def texts(prompt, **fields):
        reply = server.client.completions.create(model="smol", prompt=prompt, temperature=0, **fields)
        return [choice.text for choice in reply.choices]

    assert texts([case["prompt_token_ids"] for case in CASES[:2]], max_tokens=32) == [c["text"] for c in CASES[:2]]
    assert texts(CASES[0]["prompt_token_ids"], max_tokens=2) == ["Here's"]
    assert texts("The capital of France is", max_tokens=1) == [" Paris"]
    assert texts(["The capital of France is", "One, two, three,"], max_tokens=1) == [" Paris", " four"]


def test_seeds_repeat_and_content_parts_are_text(server):
    def answer(seed, content):
        request = CHAT | {"messages": [{"role": "user", "content": content}], "temperature": 1.5, "max_tokens": 8}
        return server.client.chat.completions.create(**request, seed=seed).choices[0].message.content

    assert answer(1, "Hello") == answer(1, [{"type": "text", "text": "Hello"}]) != answer(2, "Hello")


def test_log_probabilities_agree_across_routes_and_streams(server):
    """Those of the engine are checked against transformers elsewhere."""
    prompt, client = CASES[0]["prompt_token_ids"], server.client
    chat = client.chat.completions.create(**CHAT | {"max_tokens": 3}, logprobs=True, top_logprobs=2).choices[0]
    assert b"".join(bytes(each.bytes) for each in chat.logprobs.content).decode() == chat.message.content
    assert all(each.top_logprobs[0].token == each.token != each.top_logprobs[1].token for each in chat.logprobs.content)

    request = {"model": "smol", "prompt": prompt, "temperature": 0, "max_tokens": 3, "echo": True, "logprobs": 1}
    choice = client.completions.create(**request, extra_body={"return_token_ids": True}).choices[0]
    scores = choice.logprobs
    assert "".join(scores.tokens) == choice.text
    assert scores.text_offset == list(accumulate(map(len, scores.tokens[:-1]), initial=0))
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    assert scores.token_logprobs[-3:] == pytest.approx([each.logprob for each in chat.logprobs.content], abs=1e-3)
    streamed = [chunk.choices[0].logprobs for chunk in client.completions.create(**request, stream=True)]
    assert [at for each in streamed for at in each.text_offset] == scores.text_offset

    request |= {"prompt": prompt + choice.token_ids, "max_tokens": 0}
    echo = client.completions.create(**request, extra_body={"prompt_logprobs": 1})
    assert (echo.choices[0].text, echo.usage.completion_tokens) == (choice.text, 0)
    assert echo.choices[0].logprobs.token_logprobs[1:] == pytest.approx(scores.token_logprobs[1:], abs=1e-3)
    assert echo.choices[0].prompt_logprobs[-1][str(choice.token_ids[-1])]["rank"] == 1


def test_formats_and_biases_steer_a_real_model(server):
    class Capital(pydantic.BaseModel):
        city: Literal["Oslo", "Paris", "Rome"]

    request = CHAT | {"messages": [{"role": "user", "content": "What is the capital of France? Answer in JSON."}]}
    parsed = server.client.chat.completions.parse(**request, response_format=Capital).choices[0].message.parsed
    assert parsed == Capital(city="Paris")
    (paris,) = httpx.post(f"{server.url}/tokenize", json={"prompt": " Paris"}).json()["tokens"]
    request = {"model": "smol", "prompt": "One, two,", "max_tokens": 2, "logit_bias": {str(paris): 100}}
    assert server.client.completions.create(**request).choices[0].text == " Paris Paris"


def test_metrics_count_and_the_prefix_cache_can_be_emptied(server):
    def cached():
        request = {"model": "smol", "prompt": list(range(100, 140)), "max_tokens": 2, "temperature": 0}
        return server.client.completions.create(**request).usage.prompt_tokens_details.cached_tokens

    before = idle_metrics(server.url)
    assert (cached(), cached()) == (0, 32)
    assert httpx.post(f"{server.url}/reset_prefix_cache").status_code == 200
    assert cached() == 0
    after = idle_metrics(server.url)
    growth = {
        "prompt_tokens_total": 120,
        "generation_tokens_total": 6,
        "prefix_cache_queries_total": 120,
        "prefix_cache_hits_total": 32,
        "num_preemptions_total": 0,
        "request_success_total": 3,
        "time_to_first_token_seconds_count": 3,
        "inter_token_latency_seconds_count": 3,
        "request_queue_time_seconds_count": 3,
        "e2e_request_latency_seconds_count": 3,
    }
    assert {name: after[name] - before[name] for name in growth} == growth
    assert (after["kv_cache_usage_perc"], after["cache_config_info"]) == (0, 1)


BAD_REQUESTS = [
    ("chat/completions", b"{", "JSON"),
    ("chat/completions", b"[]", "object"),
    ("chat/completions", {}, "messages"),
    ("chat/completions", {"messages": []}, "at least one"),
    ("chat/completions", {"messages": [{"role": "wizard", "content": "a"}]}, "role"),
    ("chat/completions", {"messages": [{"role": "user"}]}, "content"),
    ("chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
    ("chat/completions", CHAT | {"temperature": -1}, "temperature"),
    ("chat/completions", CHAT | {"top_p": "high"}, "top_p"),
    ("chat/completions", CHAT | {"max_tokens": 0}, "max_tokens"),
    ("chat/completions", CHAT | {"seed": 10**30}, "seed"),
    ("chat/completions", CHAT | {"n": 129}, "n must be"),
    ("chat/completions", CHAT | {"tools": [{"type": "function"}]}, "Each of tools"),
    ("chat/completions", CHAT | {"stream": True, "stop": [""]}, "stop"),
    ("chat/completions", CHAT | {"tools": TOOLS}, "--tool-call-parser"),
    ("completions", {"prompt": ""}, "empty"),
    ("completions", {"prompt": []}, "empty"),
    ("completions", {"prompt": [1, "a"]}, "prompt"),
    ("completions", {"prompt": [[1], [49152]]}, "49152"),
    ("completions", {"prompt": [-1], "stream": True}, "-1"),
    ("completions", {"prompt": "a", "logprobs": 21}, "logprobs"),
    ("completions", {"prompt": "word " * 300}, "maximum context length is 256"),
    ("completions", b'{"prompt": "\\ud80"}', "JSON"),
]


def test_bad_requests_get_400_and_harm_no_other(server):
    with ThreadPoolExecutor(3) as pool:
        good = [
            pool.submit(server.client.chat.completions.create, **CHAT | {"messages": c["messages"]}) for c in CASES[:3]
        ]
        for route, body, cause in BAD_REQUESTS:
            reply = httpx.post(f"{server.url}/v1/{route}", **{"content" if isinstance(body, bytes) else "json": body})
            assert reply.status_code == 400, cause
            assert set(reply.json()["error"]) == {"message", "type", "param", "code"}
            assert cause in reply.json()["error"]["message"]
        assert [each.result().choices[0].message.content for each in good] == [case["text"] for case in CASES[:3]]


def test_an_unknown_model_or_route_gets_404(server):
    with pytest.raises(openai.NotFoundError, match="Ask for 'smol'"):
        server.client.chat.completions.create(**CHAT | {"model": "other"})
    assert httpx.get(f"{server.url}/v1/nothing").json()["error"]["message"] == "Not Found"
