import logging

import anthropic
import httpx
import openai
import pytest

from snugllm.spec.server_options import ServerOptions
from tests.support.scripted import scripted_server
from tests.support.server import eventually
from tests.support.tokenisers import VOCAB, save_tokeniser

KEY = "a-key-for-tests"


@pytest.fixture(scope="session")
def start_scripted(tmp_path_factory):
    folder = save_tokeniser(tmp_path_factory.mktemp("scripted"))
    return lambda **options: scripted_server(folder, ServerOptions.parse(served_model_name="m", **options), VOCAB)


@pytest.fixture(scope="session")
def shared_scripted(start_scripted):
    with start_scripted(api_key=KEY, max_queued_requests=4) as server:
        settings = {"api_key": KEY, "max_retries": 0, "timeout": 60}
        server.openai = openai.OpenAI(base_url=f"{server.url}/v1", **settings)
        server.anthropic = anthropic.Anthropic(base_url=server.url, **settings)
        server.http = httpx.Client(base_url=server.url, headers={"x-api-key": KEY}, timeout=60)
        with server.openai, server.anthropic, server.http:
            yield server


@pytest.fixture
def server_log(caplog):
    """The lines that a server in this process logs, as they come."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger = logging.getLogger("snugllm")
    logger.addHandler(handler)
    with caplog.at_level(logging.INFO, logger.name):
        yield lines
    logger.removeHandler(handler)


@pytest.fixture
def scripted(shared_scripted):
    """A server of Hermes's syntax that holds 8 requests, with a client of each kind. No test may leave a job open."""
    shared_scripted.say("Hello")
    yield shared_scripted
    eventually(lambda: not shared_scripted.engine.open)
