"""Turns of gpt-oss, Gemma 4, Qwen3.8, GLM-5.3, Kimi-K3, DeepSeek-V3.2 and V4 come out of the APIs and go back in.

The engine is scripted.
"""

import json
from typing import NamedTuple

import anthropic
import httpx
import openai
import pytest

from snugllm.spec.server_options import ServerOptions
from snugllm.text.grammar import compile_grammar
from tests.server.test_openai import answer
from tests.support.elements import DSML_CALL, K3_VOCAB, V4_CALL, XTML_CALL, save_k3, save_v4, save_v32, xtml
from tests.support.responses import respond, text_in
from tests.support.scripted import scripted_server
from tests.support.templates import save_published
from tests.support.tokenisers import VOCAB
from tests.support.tools import CALLS, OSLO, TOOLS, for_anthropic, for_responses

pytestmark = pytest.mark.hub

QUESTION = {"role": "user", "content": "Two to Oslo."}
THINKING = {"type": "enabled", "budget_tokens": 1024}
SCHEMA = TOOLS[0]["function"]["parameters"]


class Turns(NamedTuple):
    thought: str
    remark: str
    call: str  # with the token that ends the turn
    final: str  # of any content
    shown_again: str  # the end of the prompt that has the call's result


FAMILIES = {
    "gptoss": Turns(
        thought="<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        remark="<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant",
        call=f"<|channel|>commentary to=functions.find_train <|constrain|>json<|message|>{json.dumps(OSLO)}<|call|>",
        final="<|channel|>final<|message|>{}<|return|>",
        shown_again="<|channel|>analysis<|message|>Hm.\n\nWait.<|end|><|start|>assistant to=functions.find_train"
        f"<|channel|>commentary json<|message|>{json.dumps(OSLO)}<|call|><|start|>functions.find_train to=assistant"
        '<|channel|>commentary<|message|>"Noon"<|end|><|start|>assistant',
    ),
    "gemma4_v10": Turns(
        thought="<|channel>thought\nHm.\n<channel|>",
        remark="Wait.",
        call=CALLS["gemma4"] + "<|tool_response>",
        final="{}<turn|>",
        shown_again='<|turn>model\n<|channel>thought\nHm.\n<channel|>Wait.<|tool_call>call:find_train{seats:2,to:<|"|>'
        'Oslo<|"|>}<tool_call|><|tool_response>response:find_train{value:<|"|>Noon<|"|>}<tool_response|>'
        "<|channel>thought\n",
    ),
    "qwen3_8_v2": Turns(
        thought="Hm.\n</think>\n\n",
        remark="Wait.\n\n",
        call=CALLS["qwen3_coder"] + "<|im_end|>",
        final="{}<|im_end|>",
        shown_again=f"<think>\nHm.\n</think>\n\nWait.\n\n{CALLS['qwen3_coder']}<|im_end|>\n<|im_start|>user\n"
        "<tool_response>\nNoon\n</tool_response><|im_end|>\n<|im_start|>assistant\n<think>\n",
    ),
    "glm5_3": Turns(
        thought="Hm.</think>",
        remark="Wait.",
        call=CALLS["glm47"] + "<|observation|>",
        final="{}<|user|>",
        shown_again=f"<|assistant|><think>Hm.</think>Wait.{CALLS['glm47']}<|observation|>"
        "<tool_response>Noon</tool_response><|assistant|><think>",
    ),
    "kimi_k3": Turns(
        thought=xtml("Hm.[/think][response]"),
        remark="Wait.",
        call=xtml(f"[/response]{XTML_CALL}[/message]<|end_of_msg|>"),
        final=xtml("{}[/response][/message]<|end_of_msg|>"),
        shown_again=xtml(
            f"[think]Hm.[/think][response]Wait.[/response]{XTML_CALL}[/message]<|end_of_msg|>"
            '[message role="tool" tool="find_train" index="1"]Noon[/message]<|end_of_msg|>'
            '[message role="assistant"][think]'
        ),
    ),
    "deepseek_v32": Turns(
        thought="Hm.</think>",
        remark="Wait.",
        call=f"\n\n{DSML_CALL}<｜end▁of▁sentence｜>",
        final="{}<｜end▁of▁sentence｜>",
        shown_again=f"<think>Hm.</think>Wait.\n\n{DSML_CALL}<｜end▁of▁sentence｜>"
        "\n\n<function_results>\n<result>Noon</result>\n</function_results>\n\n<think>",
    ),
    "deepseek_v4": Turns(
        thought="Hm.</think>",
        remark="Wait.",
        call=f"\n\n{V4_CALL}<｜end▁of▁sentence｜>",
        final="{}<｜end▁of▁sentence｜>",
        shown_again=f"<think>Hm.</think>Wait.\n\n{V4_CALL}<｜end▁of▁sentence｜>"
        "<｜User｜><tool_result>Noon</tool_result><｜Assistant｜><think>",
    ),
}
WITHOUT_TEMPLATE = {"kimi_k3": save_k3, "deepseek_v32": save_v32, "deepseek_v4": save_v4}


@pytest.fixture(scope="module", params=FAMILIES)
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    if request.param in WITHOUT_TEMPLATE:
        WITHOUT_TEMPLATE[request.param](folder)
    else:
        save_published(folder, request.param)
    vocab_size = K3_VOCAB if request.param == "kimi_k3" else VOCAB
    with scripted_server(folder, ServerOptions.parse(served_model_name="m"), vocab_size) as server:
        server.turns = FAMILIES[request.param]
        server.openai = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        server.anthropic = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
        with server.openai, server.anthropic:
            yield server


def say(server, *parts):
    """Script an answer, after whose own end the model would go on."""
    server.say("".join(parts) + " and more")


def ask_anthropic(server, messages=(QUESTION,), **fields):
    """Return the whole reply, after checking that the stream adds up to the same."""
    fields = {"model": "m", "max_tokens": 500, "messages": messages, "thinking": THINKING} | fields
    with server.anthropic.messages.stream(**fields) as stream:
        streamed = stream.get_final_message()
    whole = server.anthropic.messages.create(**fields)
    blocks = [
        [block.model_dump(include={"type", "thinking", "text", "name", "input"}) for block in reply.content]
        for reply in (whole, streamed)
    ]
    assert (blocks[0], whole.stop_reason) == (blocks[1], streamed.stop_reason)
    return whole


def grammar_allows(server, *parts):
    matcher = compile_grammar(server.frontend.grammar_tokenizer, server.engine.jobs[-1].grammar)
    return matcher.consume_tokens(server.frontend.encode("".join(parts)))


def test_a_turn_goes_round_through_openais_api(server):
    turns = server.turns
    say(server, turns.thought, turns.remark, turns.call)
    ask = {"tools": TOOLS, "reasoning_effort": "high"}
    reasoning, content, [(name, arguments)], reason = answer(server.openai, **ask)
    assert (reasoning, content, name, json.loads(arguments), reason) == (
        "Hm.",
        "Wait.",
        "find_train",
        OSLO,
        "tool_calls",
    )
    message = server.openai.chat.completions.create(model="m", messages=[QUESTION], **ask).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Noon"}
    say(server, turns.thought, turns.final.format("At noon."))
    assert answer(server.openai, messages=[QUESTION, message, result], **ask) == ("Hm.", "At noon.", [], "stop")
    assert server.prompt.endswith(turns.shown_again)


def test_a_turn_goes_round_through_anthropics_api(server):
    turns = server.turns
    say(server, turns.thought, turns.remark, turns.call)
    reply = ask_anthropic(server, tools=for_anthropic(TOOLS))
    thought, text, use = reply.content
    assert (thought.thinking, text.text, use.input, reply.stop_reason) == ("Hm.", "Wait.", OSLO, "tool_use")
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "Noon"}
    messages = [QUESTION, {"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
    say(server, turns.thought, turns.final.format("At noon."))
    reply = ask_anthropic(server, messages, tools=for_anthropic(TOOLS), output_config={"effort": "max"})
    assert (reply.content[1].text, reply.stop_reason) == ("At noon.", "end_turn")
    assert server.prompt.endswith(turns.shown_again)


def test_a_turn_goes_round_through_the_responses_api(server):
    turns = server.turns
    ask = {"model": "m", "tools": for_responses(TOOLS), "reasoning": {"effort": "high"}}
    with httpx.Client(base_url=server.url) as http:
        say(server, turns.thought, turns.remark, turns.call)
        output = respond(http, ask | {"input": [QUESTION]})["output"]
        thought, text, arguments = map(text_in, output)
        assert (thought, text, json.loads(arguments)) == ("Hm.", "Wait.", OSLO)
        result = {"type": "function_call_output", "call_id": output[-1]["call_id"], "output": "Noon"}
        say(server, turns.thought, turns.final.format("At noon."))
        output = respond(http, ask | {"input": [QUESTION, *output, result]})["output"]
    assert [text_in(item) for item in output] == ["Hm.", "At noon."]
    assert server.prompt.endswith(turns.shown_again)


def test_both_apis_force_a_call_or_a_format_after_the_reasoning(server):
    turns = server.turns
    call = (turns.thought, turns.call)
    formatted = (turns.thought, turns.final.format(json.dumps(OSLO)))
    say(server, *call)
    assert answer(server.openai, tools=TOOLS, tool_choice="required", reasoning_effort="low")[3] == "tool_calls"
    assert (grammar_allows(server, *call), grammar_allows(server, *formatted)) == (True, False)
    named = {"type": "tool", "name": "find_train"}
    assert ask_anthropic(server, tools=for_anthropic(TOOLS), tool_choice=named).content[1].input == OSLO
    assert (grammar_allows(server, *call), grammar_allows(server, *formatted)) == (True, False)

    say(server, *formatted)
    wanted = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}
    assert answer(server.openai, response_format=wanted, reasoning_effort="low")[:2] == ("Hm.", json.dumps(OSLO))
    assert (grammar_allows(server, *call), grammar_allows(server, *formatted)) == (False, True)
    assert ("response_format=json_schema" in server.prompt) == (turns is FAMILIES["kimi_k3"])
    config = {"format": {"type": "json_schema", "schema": SCHEMA}}
    reply = ask_anthropic(server, output_config=config)
    count = server.anthropic.messages.count_tokens(
        model="m", messages=[QUESTION], thinking=THINKING, output_config=config
    )
    assert count.input_tokens == len(server.engine.jobs[-1].prompt)
    older = {"output_format": config["format"]}
    assert count == server.anthropic.messages.count_tokens(
        model="m", messages=[QUESTION], thinking=THINKING, extra_body=older
    )
    assert json.loads(reply.content[1].text) == OSLO
    assert (grammar_allows(server, *call), grammar_allows(server, *formatted)) == (False, True)


@pytest.mark.parametrize("server", ["kimi_k3"], indirect=True)
def test_a_system_message_may_hold_nothing_but_tools(server):
    say(server, server.turns.thought, server.turns.final.format("Noon."))
    server.openai.chat.completions.create(model="m", messages=[QUESTION, {"role": "system", "tools": TOOLS}])
    assert "find_train" in server.prompt


@pytest.mark.parametrize("server", ["kimi_k3"], indirect=True)
@pytest.mark.parametrize(("choice", "calls"), [("auto", 1), ("none", 0)])
def test_tool_choice_holds_for_the_tools_of_a_message(server, choice, calls):
    say(server, server.turns.thought, server.turns.remark, server.turns.call)
    messages = [QUESTION, {"role": "system", "tools": TOOLS}]
    reply = server.openai.chat.completions.create(model="m", messages=messages, tool_choice=choice)
    assert len(reply.choices[0].message.tool_calls or []) == calls
    assert ("MUST NOT call" in server.prompt) == (choice == "none")


def test_a_last_message_of_the_assistant_is_continued(server):
    say(server, server.turns.final.format(" noon.").removeprefix("<|channel|>final<|message|>"))
    (block,) = ask_anthropic(server, [QUESTION, {"role": "assistant", "content": "At"}]).content
    assert (server.prompt.endswith("At"), block.text) == (True, " noon.")
