"""The routes, through OpenAI's own client."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from tests.support.checkpoints import GRANITE, SMOLLM2, greedy_cases
from tests.support.server import serving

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
    ("chat/completions", CHAT | {"max_completion_tokens": 223}, "lower max_tokens to 222"),
    ("chat/completions", CHAT | {"seed": 10**30}, "seed"),
    ("chat/completions", CHAT | {"n": 2}, "not support n"),
    ("chat/completions", CHAT | {"tools": [{"type": "function"}]}, "not support tools"),
    ("chat/completions", CHAT | {"stream": True, "stop": [""]}, "stop"),
    ("completions", {"prompt": ""}, "empty"),
    ("completions", {"prompt": []}, "empty"),
    ("completions", {"prompt": [1, "a"]}, "prompt"),
    ("completions", {"prompt": [[1], [49152]]}, "49152"),
    ("completions", {"prompt": [-1], "stream": True}, "-1"),
    ("completions", {"prompt": "a", "logprobs": 0}, "logprobs"),
    ("completions", {"prompt": "word " * 300}, "maximum context length is 256"),
    ("completions", {"prompt": "a" * 5_000_000}, "is over"),
    ("completions", b'{"prompt": "\\ud800"}', "JSON"),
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
