"""A model may be served under several names."""

import anthropic
import openai
import pytest

from snugllm.spec.server_options import ServerOptions
from tests.support.scripted import scripted_server
from tests.support.tokenisers import VOCAB, save_tokeniser


def test_each_name_is_listed_and_answered_under_the_first(tmp_path):
    options = ServerOptions.parse(served_model_name=["first", "a/second", "first"])
    hello = [{"role": "user", "content": "Hello"}]
    with (
        scripted_server(save_tokeniser(tmp_path), options, VOCAB) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client,
        anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as claude,
    ):
        server.say("Hello")
        assert [model.id for model in client.models.list()] == ["first", "a/second"]
        assert client.models.retrieve("a/second").id == "a/second"
        assert client.chat.completions.create(model="a/second", messages=hello).model == "first"
        assert client.responses.create(model="a/second", input="Hello").model == "first"
        assert claude.messages.create(model="a/second", messages=hello, max_tokens=9).model == "first"
        with pytest.raises(openai.NotFoundError, match="Ask for 'first'"):
            client.chat.completions.create(model="third", messages=hello)
