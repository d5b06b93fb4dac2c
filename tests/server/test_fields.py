"""Each field that changes the answer is obeyed or refused, on both APIs. The engine is scripted."""

import pytest

CHAT, MESSAGES, COMPLETIONS = ROUTES = ("/v1/chat/completions", "/v1/messages", "/v1/completions")
ASKING = {
    "stop_regex": "a+",
    "input_ids": [1],
    "separate_reasoning": False,
    "return_tokens_as_token_ids": True,
    "logprob_token_ids": [1],
    "grammar": 'root ::= "a"',
    "repeat_penalty": 1.1,
    "typical_p": 0.9,
    "dry_multiplier": 0.8,
    "xtc_probability": 0.5,
    "mirostat": 2,
    "top_n_sigma": 1.5,
}
IDLE = {
    "grammar": "",
    "separate_reasoning": True,
    "include_reasoning": True,
    "repeat_penalty": 1.0,
    "typical_p": 1,
    "dry_multiplier": 0,
    "xtc_probability": 0.0,
    "mirostat": 0,
    "top_n_sigma": -1,
    "n_predict": -1,
    "n": 1,
    "metadata": {"user_id": "a"},
}


def ask(scripted, route, **fields):
    prompt = {"prompt": "Hi"} if route == COMPLETIONS else {"messages": [{"role": "user", "content": "Hi"}]}
    return scripted.http.post(route, json=prompt | {"max_tokens": 99} | fields)


def text_of(reply):
    body = reply.raise_for_status().json()
    if "content" in body:
        return "".join(block.get("text", "") for block in body["content"])
    (choice,) = body["choices"]
    return choice["text"] if "text" in choice else choice["message"]["content"]


def refusal(reply):
    assert reply.status_code == 400
    return reply.json()["error"]["message"]


@pytest.mark.parametrize("route", ROUTES)
def test_what_snug_lacks_is_refused_by_name_unless_it_asks_for_nothing(scripted, route):
    for name, value in ASKING.items():
        assert name in refusal(ask(scripted, route, **{name: value}))
    assert text_of(ask(scripted, route, **IDLE)) == "Hello"


@pytest.mark.parametrize(
    ("route", "fields", "name"),
    [
        (CHAT, {"system": "Be brief."}, "system"),
        (CHAT, {"thinking": {"type": "enabled", "budget_tokens": 9}, "thinking_token_budget": 8}, "differ"),
        (COMPLETIONS, {"thinking_token_budget": 8}, "thinking_token_budget"),
        (CHAT, {"reasoning": {"max_tokens": 9}}, "max_tokens"),
        (CHAT, {"thinking": {"type": "enabled"}, "enable_thinking": False}, "both on and off"),
        (CHAT, {"enable_thinking": "no"}, "enable_thinking"),
        (CHAT, {"cache_salt": ""}, "cache_salt"),
        (MESSAGES, {"n": 2}, "support n"),
        (MESSAGES, {"include_reasoning": False}, "include_reasoning"),
        (COMPLETIONS, {"enable_thinking": False}, "enable_thinking"),
    ],
)
def test_what_a_route_cannot_obey_is_refused(scripted, route, fields, name):
    assert name in refusal(ask(scripted, route, **fields))


@pytest.mark.parametrize("route", [CHAT, MESSAGES])
@pytest.mark.parametrize("on", [False, True])
def test_every_spelling_of_the_thinking_switch_reaches_the_template(scripted, route, on):
    for fields in (
        {"enable_thinking": on},
        {"enable_thinking": on, "reasoning_effort": "low"},
        {"thinking": {"type": "enabled" if on else "disabled"}},
        {"reasoning": {"enabled": on}},
        {"reasoning": {"effort": "high" if on else "none"}},
        {"reasoning_effort": "high" if on else "none"},
    ):
        ask(scripted, route, **fields).raise_for_status()
        assert scripted.prompt.endswith("<think>" if on else "<think></think>"), fields


@pytest.mark.parametrize("stream", [False, True])
def test_the_reasoning_can_be_left_out(scripted, stream):
    scripted.say("Secretly.</think>Hello")
    reply = ask(scripted, CHAT, enable_thinking=True, include_reasoning=False, stream=stream)
    assert "reasoning" not in reply.raise_for_status().text
    assert stream or text_of(reply) == "Hello"


@pytest.mark.parametrize("route", ROUTES)
def test_other_servers_names_for_stops_lengths_and_formats_are_obeyed(scripted, route):
    scripted.say("One. Two! Three")
    assert text_of(ask(scripted, route, stop="!")) == "One. Two"
    assert text_of(ask(scripted, route, stop=["!"], stop_sequences=["."])) == "One"
    ask(scripted, route, n_predict=3, seed=7, min_p=0.5, response_format={"type": "json_object"}).raise_for_status()
    job = scripted.engine.jobs[-1]
    assert (job.max_tokens, job.sampling.seed, job.sampling.min_p, job.sampling.masked) == (3, 7, 0.5, True)


@pytest.mark.parametrize("route", ROUTES)
def test_salts_and_extra_keys_set_requests_apart(scripted, route):
    keys = [{}, {"cache_salt": "a"}, {"cache_salt": "ab"}, {"extra_key": "a"}, {"cache_salt": "a", "extra_key": "b"}]
    for fields in keys:
        ask(scripted, route, **fields).raise_for_status()
    assert len({job.cache_salt for job in scripted.engine.jobs[-len(keys) :]}) == len(keys)


@pytest.mark.parametrize("route", ROUTES)
def test_restrictions_reach_the_engine(scripted, route):
    fields = {"min_tokens": 1, "bad_words": ["xy"], "allowed_token_ids": [3], "truncate_prompt_tokens": 1}
    assert text_of(ask(scripted, route, **fields, stop="ll", include_stop_str_in_output=True)) == "Hell"
    job = scripted.engine.jobs[-1]
    assert (len(job.prompt), job.restrictions.min_tokens) == (1, 1)
    assert int.from_bytes(job.restrictions.allowed, "little") == 1 << 3
    assert job.restrictions.banned_after


@pytest.mark.parametrize("route", [CHAT, MESSAGES])
def test_a_thinking_budget_has_two_names(scripted, route):
    for fields in (
        {"thinking": {"type": "enabled", "budget_tokens": 9}},
        {"enable_thinking": True, "thinking_token_budget": 9},
    ):
        ask(scripted, route, **fields).raise_for_status()
        assert scripted.engine.jobs[-1].restrictions.thinking.tokens == 9
