import json

import pytest

from snugllm.server import limits
from snugllm.spec.messages import ResetPrefixCache
from tests.support.server import eventually

ASK = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9, "stream": True}
COMMENT = [": keep-alive", ""]


class SlowPrompt:
    """This answer has no token until it is given some."""

    def __init__(self):
        self.updates = iter(())

    def __iter__(self):
        return self.updates


def text_in(event):
    match event:
        case {"choices": [{"delta": {"content": text}}]} | {"choices": [{"text": text}]}:
            return text
        case {"delta": {"text": text}} | {"delta": str(text)}:
            return text
    return ""


@pytest.mark.parametrize(
    ("route", "body", "keep_alive"),
    [
        ("/v1/chat/completions", ASK, COMMENT),
        ("/v1/completions", {"prompt": "Hi", "stream": True}, COMMENT),
        ("/v1/responses", {"input": "Hi", "stream": True}, COMMENT),
        ("/v1/messages", ASK, ["event: ping", 'data: {"type":"ping"}', ""]),
    ],
)
def test_a_stream_has_only_keep_alives_before_its_first_token(scripted, monkeypatch, route, body, keep_alive):
    engine = scripted.engine
    answer = SlowPrompt()
    make_updates = engine._answer
    monkeypatch.setattr(engine, "_answer", lambda job, tokens: answer)
    monkeypatch.setattr(limits, "SILENT_SECONDS", 0.01)
    with scripted.http.stream("POST", route, json=body) as reply:
        lines = reply.iter_lines()
        assert [next(lines) for _ in keep_alive * 3] == keep_alive * 3
        eventually(lambda: engine.open)
        job = engine.jobs[-1]
        answer.updates = make_updates(job, engine.script(job))
        engine._inbox.put(ResetPrefixCache())  # Any message wakes the engine.
        events = [json.loads(line.removeprefix("data:")) for line in lines if line.startswith("data: {")]
    assert "".join(text_in(event) for event in events) == "Hello"
