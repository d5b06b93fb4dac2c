"""A turn of MiniMax-M2's comes out of both APIs, and goes back in as the model wrote it. The engine is scripted."""

import anthropic
import openai
import pytest

from snugllm.spec.server_options import ServerOptions
from tests.support.scripted import scripted_server
from tests.support.tokenisers import MINIMAX_MARKERS, MINIMAX_TEMPLATE, VOCAB, save_tokeniser
from tests.support.tools import CALLS, OSLO, TOOLS, for_anthropic

QUESTION = {"role": "user", "content": "Two to Oslo."}
TWO_CALLS = CALLS["minimax_m2"].replace("</invoke>", '</invoke>\n<invoke name="list_stations">\n</invoke>')
TURN = f"Hm.\n</think>\n\nWait.\n{TWO_CALLS}"
NEXT_PROMPT_ENDING = (
    f"<|start|>ai\n<think>\n{TURN}<|end|><response>Noon</response><response>Oslo</response><|start|>ai\n<think>\n"
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = save_tokeniser(tmp_path_factory.mktemp("minimax"), MINIMAX_TEMPLATE, MINIMAX_MARKERS)
    with scripted_server(folder, ServerOptions.parse(served_model_name="m"), VOCAB) as server:
        server.say(TURN)
        yield server


def test_a_turn_goes_round_through_openais_api(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        choice = client.chat.completions.create(model="m", messages=[QUESTION], tools=TOOLS).choices[0]
        message = choice.message
        assert (message.reasoning, message.content, choice.finish_reason) == ("Hm.", "Wait.", "tool_calls")
        first, second = message.tool_calls
        results = [
            {"role": "tool", "tool_call_id": second.id, "content": "Oslo"},
            {"role": "tool", "tool_call_id": first.id, "content": "Noon"},
        ]
        client.chat.completions.create(model="m", messages=[QUESTION, message, *results], tools=TOOLS)
    assert server.prompt.endswith(NEXT_PROMPT_ENDING)


def test_a_turn_goes_round_through_anthropics_api(server):
    ask = {"model": "m", "max_tokens": 500, "tools": for_anthropic(TOOLS)}
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
        with client.messages.stream(messages=[QUESTION], **ask) as stream:
            reply = stream.get_final_message()
        thought, text, first, second = reply.content
        assert (thought.thinking, text.text, reply.stop_reason) == ("Hm.", "Wait.", "tool_use")
        assert (first.input, second.input) == (OSLO, {})
        results = [
            {"type": "tool_result", "tool_use_id": first.id, "content": "Noon"},
            {"type": "tool_result", "tool_use_id": second.id, "content": "Oslo"},
        ]
        turn = {"role": "assistant", "content": reply.content}
        client.messages.create(messages=[QUESTION, turn, {"role": "user", "content": results}], **ask)
    assert server.prompt.endswith(NEXT_PROMPT_ENDING)
