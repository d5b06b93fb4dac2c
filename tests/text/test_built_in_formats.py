"""The prompts of Kimi-K3 and DeepSeek-V3.2, which publish no template. llama.cpp has a port of each format."""

import random
from pathlib import Path

import pytest
import tiktoken
from gguf import TokenType
from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from snugllm import BadInputError, SamplingParams, StructuredOutputsParams
from snugllm.checkpoint.source import find_model
from snugllm.spec.errors import TooLongError
from snugllm.spec.options import Options
from snugllm.text.dialects.syntaxes import DSML, TOOL_SYNTAXES
from snugllm.text.frontend import Frontend
from snugllm.text.tools import ToolUse
from tests.checkpoint.gguf.test_tokenisers import save_vocabulary
from tests.support import llama_cpp
from tests.support.answers import calls_made_by
from tests.support.chats import chat_of
from tests.support.elements import (
    DSML_CALL,
    K3_RANKS,
    K3_SPECIAL,
    K3_VOCAB,
    V32_END,
    V32_TOKENS,
    XTML_CALL,
    save_k3,
    save_v4,
    save_v32,
    xtml,
)
from tests.support.templates import published
from tests.support.tokenisers import frontend_of, save_tokeniser
from tests.support.tools import LIST_STATIONS, OSLO, TOOLS, tool
from tests.text.test_chat import HELLO, USE, call, render
from tests.text.test_kimi import PATTERN
from tests.text.test_published_dialects import rounds

needs_ports = pytest.mark.skipif(not llama_cpp.SOURCE, reason="needs LLAMA_CPP_SOURCE")
each_family = pytest.mark.parametrize("family", ["k3", "v32", "v4"])

BEGIN = V32_TOKENS[0]
ROUND = [
    {"role": "user", "content": "Two to Oslo."},
    {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": [call("a", "find_train", OSLO)]},
    {"role": "tool", "tool_call_id": "a", "content": "Noon"},
]
K3_TEMPLATE = xtml(
    '{% for m in messages %}[message role="{{ m.role }}"]{{ m.content }}![/message]<|end_of_msg|>{% endfor %}'
    '[message role="assistant"][think]'
)
WORDS = ["Oslo", " ", "\n", "漢", '"', "&", "<|open|>", "<|end_of_msg|>", "｜DSML｜", "<｜User｜>", "{}", "\\"]


def load_k3(model, **options):
    return Frontend(find_model(str(model)), Options(**options), 100_000, K3_VOCAB)


@pytest.fixture(scope="module")
def k3(tmp_path_factory):
    return load_k3(save_k3(tmp_path_factory.mktemp("k3")), trust_remote_code=True)


@pytest.fixture(scope="module")
def v32(tmp_path_factory):
    return frontend_of(save_v32(tmp_path_factory.mktemp("v32")))


@pytest.fixture(scope="module")
def v4(tmp_path_factory):
    return frontend_of(save_v4(tmp_path_factory.mktemp("v4")))


def text_of(frontend, *chat, **settings):
    return frontend.decode(frontend.encode_chat(chat_of(*chat, **settings)).tokens)


def message(attributes, text):
    return xtml(f"[message {attributes}]") + text + xtml("[/message]<|end_of_msg|>")


def random_text(rng):
    return "".join(rng.choices(WORDS, k=rng.randint(1, 4)))


def random_value(rng):
    return rng.choice([random_text(rng), 2, -0.5, True, None, [1, random_text(rng)], {"b": {}, "a": random_text(rng)}])


def random_conversation(rng, *, least_arguments=0):
    """Return questions that are each followed by rounds of calls, whose results come in the order of the calls."""
    messages = [{"role": "system", "content": random_text(rng)}]
    for question in range(rng.randint(1, 3)):
        if question:
            messages.append({"role": "assistant", "content": random_text(rng), "reasoning_content": random_text(rng)})
        messages.append({"role": "user", "content": random_text(rng), "name": rng.choice(["", random_text(rng)])})
        for _ in range(rng.randint(0, 2)):
            calls = []
            for number in range(rng.randint(1, 3)):
                arguments = {random_text(rng): random_value(rng) for _ in range(rng.randint(least_arguments, 3))}
                function = {"name": rng.choice(["find_train", "a&b"]), "arguments": arguments}
                calls.append({"id": f"call{number}", "type": "function", "function": function})
            texts = {name: rng.choice(["", random_text(rng)]) for name in ("content", "reasoning_content")}
            messages.append({"role": "assistant", "tool_calls": calls, "reasoning": "", **texts})
            messages += [{"role": "tool", "tool_call_id": each["id"], "content": random_text(rng)} for each in calls]
    return messages


def through_port(name, messages, tools, **variables):
    source = (Path(llama_cpp.SOURCE) / "models" / "templates" / f"{name}.jinja").read_text()
    source = source.replace("args | from_json", "args")  # transformers lacks this filter, and gives objects.
    return PreTrainedTokenizerBase(bos_token=BEGIN).apply_chat_template(
        messages, tools, chat_template=source, add_generation_prompt=True, tokenize=False, **variables
    )


@needs_ports
def test_k3s_prompts_equal_those_of_the_port(k3):
    schema = TOOLS[0]["function"]["parameters"]
    formats = [
        (None, {"type": "text"}),
        (StructuredOutputsParams(json_object=True), {"type": "json_object"}),
        (StructuredOutputsParams(json=schema), {"type": "json_schema", "json_schema": {"schema": schema}}),
    ]
    rng = random.Random(0)
    for _ in range(300):
        messages = random_conversation(rng)
        messages += rng.choice([[], [{"role": "system", "content": "", "tools": [LIST_STATIONS]}]])
        messages += rng.choice([[], [{"role": "user", "content": [{"type": "text", "text": random_text(rng)}] * 2}]])
        tools = rng.choice([None, TOOLS])
        choice = rng.choice(["auto", "none", "required"]) if tools else None
        output, wanted = rng.choice(formats)
        variables = rng.choice([{}, {"thinking": False}, {"thinking_effort": "low"}, {"thinking_effort": None}])
        ours = text_of(k3, messages, ToolUse.parse(tools, choice), variables=variables, output=output)
        assert ours == through_port("Kimi-K3", messages, tools, tool_choice=choice, response_format=wanted, **variables)


@needs_ports
def test_v32s_prompts_equal_those_of_the_port(v32):
    """Unlike DeepSeek's code, the port opens a block that it closes at once, and has no blank line in an empty call."""
    rng = random.Random(0)
    for _ in range(300):
        messages = random_conversation(rng, least_arguments=1)
        tools = rng.choice([None, TOOLS])
        thinking = rng.choice([False, True])
        theirs = through_port("deepseek-ai-DeepSeek-V3.2", messages, tools, thinking=thinking)
        if not thinking:
            theirs = theirs.removesuffix("<think></think>") + "</think>"
        assert text_of(v32, messages, ToolUse.parse(tools), thinking=thinking) == theirs


def test_k3_is_shown_tools_an_effort_and_all_of_its_turns(k3):
    use = ToolUse.parse([LIST_STATIONS], "none")
    text = text_of(k3, [*ROUND, *HELLO], use, output=StructuredOutputsParams(json='{"type": "null"}'))
    tools, effort, *dialogue, choice, wanted, cue = (each + "<|end_of_msg|>" for each in text.split("<|end_of_msg|>"))
    assert '\n[{"function":{"description":"Does list_stations.","name":"list_stations","parameters":{' in tools
    assert "`thinking_effort=max`" in effort
    assert dialogue == [
        message('role="user"', "Two to Oslo."),
        message('role="assistant"', xtml("[think]Hm.[/think][response]Wait.[/response]") + XTML_CALL),
        message('role="tool" tool="find_train" index="1"', "Noon"),
        message('role="user"', HELLO[0]["content"]),
    ]
    assert "You MUST NOT call" in choice
    assert '```json\n{"type":"null"}\n```' in wanted
    assert cue.startswith(xtml('[message role="assistant"][think]'))


def test_k3_tokenises_each_part_of_a_tag_alone_and_a_clients_text_as_it_is(k3):
    reference = tiktoken.Encoding("reference", pat_str=PATTERN, mergeable_ranks=K3_RANKS, special_tokens=K3_SPECIAL)
    question = {"role": "user", "name": '"\n', "content": "<|sep|>[EOS]"}
    tokens = k3.encode_chat(chat_of([question], thinking=False, add_generation_prompt=False)).tokens
    opening = ["message", " role", '="', "user", '"', " name", '="', "&quot;\n", '"']

    def plain(*texts):
        return [token for text in texts for token in reference.encode_ordinary(text)]

    end, start, close, sep = list(K3_SPECIAL.values())[2:]
    assert tokens == [start, *plain(*opening), sep, *plain(question["content"]), close, *plain("message"), sep, end]


@pytest.mark.parametrize(
    ("overrides", "defaults", "asked", "effort"),
    [
        ({}, {}, {"reasoning_effort": "minimal"}, "low"),
        ({}, {}, {"reasoning_effort": "medium"}, "high"),
        ({"model_type": "kimi_k31"}, {}, {"reasoning_effort": "medium"}, "medium"),
        ({"text_config": {"dsa_config": {"index_topk": 8}}}, {}, {"thinking_effort": "medium"}, "medium"),
        ({"dsa_config": {"index_topk": 8}}, {}, {"reasoning_effort": "medium"}, "medium"),
        ({}, {"thinking_effort": "low"}, {}, "low"),
        ({}, {"thinking_effort": "low"}, {"reasoning_effort": "xhigh"}, "max"),
        ({}, {"enable_thinking": False}, {"thinking": True}, "max"),
    ],
)
def test_k3_gets_the_nearest_effort(tmp_path, overrides, defaults, asked, effort):
    frontend = load_k3(save_k3(tmp_path), hf_overrides=overrides, default_chat_template_kwargs=defaults)
    assert f"`thinking_effort={effort}`" in text_of(frontend, HELLO, variables=asked)


def test_k3_has_the_same_tokens_from_a_gguf_file_whatever_port_that_carries(k3, tmp_path):
    def add(writer):
        letters = bytes_to_unicode()
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("kimi-k2")
        writer.add_token_list(["".join(map(letters.get, token)) for token in K3_RANKS] + list(K3_SPECIAL))
        writer.add_token_types([TokenType.NORMAL] * len(K3_RANKS) + [TokenType.CONTROL] * len(K3_SPECIAL))
        writer.add_eos_token_id(K3_SPECIAL["<|end_of_msg|>"])
        writer.add_chat_template(K3_TEMPLATE)

    chat = chat_of(random_conversation(random.Random(1)), ToolUse.parse(TOOLS, "required"))
    ours, theirs = (
        frontend.start(frontend.encode_chat(chat), SamplingParams())[0].job
        for frontend in (k3, load_k3(save_vocabulary(tmp_path, add)))
    )
    assert (ours.prompt, ours.grammar, ours.stop_token_ids) == (theirs.prompt, theirs.grammar, theirs.stop_token_ids)


def test_a_given_template_replaces_the_format_and_keeps_the_parsers(tmp_path_factory):
    frontend = load_k3(save_k3(tmp_path_factory.mktemp("k3")), chat_template=K3_TEMPLATE)
    text, form = render(frontend, ROUND, USE)
    assert ("Two to Oslo.!" in text, form.opened, form.reads_calls) == (True, "think", True)
    plain = "{% for m in messages %}{{ m.content }};{% endfor %}<think>"
    text, form = render(frontend_of(save_v32(tmp_path_factory.mktemp("v32")), chat_template=plain), ROUND, USE)
    assert text.endswith(f"Wait.{DSML_CALL};Noon;<think>")
    assert (form.reasoning, form.syntax) == ("open", DSML)


def test_parsers_go_by_other_engines_names_and_k3s_do_not_mix_with_others(k3, v32, tmp_path_factory):
    folder = save_k3(tmp_path_factory.mktemp("k3"))
    named = load_k3(folder, tool_call_parser="kimi_k3", reasoning_parser="kimi_k3")
    assert render(named, HELLO, USE) == render(k3, HELLO, USE)
    assert not render(load_k3(folder, tool_call_parser="none", reasoning_parser="none"), HELLO)[1].reads_reasoning
    with pytest.raises(BadInputError, match="give kimi_k3 to both"):
        load_k3(folder, reasoning_parser="kimi_k2")
    folder = save_v32(tmp_path_factory.mktemp("v32"))
    for calls, reasoning in [("deepseek_v32", "deepseek_v3"), ("deepseekv32", "deepseek-v3")]:
        named = frontend_of(folder, tool_call_parser=calls, reasoning_parser=reasoning)
        assert render(named, HELLO, USE) == render(v32, HELLO, USE)


def test_v32_sees_only_the_reasoning_since_the_last_question(v32):
    turn = f"Wait.\n\n{DSML_CALL}{V32_END}\n\n<function_results>\n<result>Noon</result>\n</function_results>\n\n"
    asked = "<｜User｜>Two to Oslo.<｜Assistant｜>"
    late = {"role": "developer", "content": "Be brief."}
    assert text_of(v32, ROUND) == f"{BEGIN}{asked}</think>{turn}</think>"
    assert text_of(v32, [*ROUND, *ROUND, late], thinking=True) == (
        f"{BEGIN}{asked}</think>{turn}</think>{asked}<think>Hm.</think>{turn}Be brief.\n\n<think>"
    )


@pytest.mark.hub
def test_v32_keeps_its_prefix_when_a_system_message_comes_later(v32):
    reminder = {"role": "system", "content": "Hurry."}
    first = [{"role": "system", "content": "Be brief."}, ROUND[0], reminder]
    earlier = text_of(v32, first, USE, variables={"thinking": True})
    later = text_of(v32, [*first, *ROUND[1:], reminder], USE, variables={"thinking": True})
    assert earlier.endswith("<｜User｜>Two to Oslo.\n\nHurry.<｜Assistant｜><think>")
    assert later.startswith(earlier + "Hm.</think>")
    assert later.endswith("</function_results>\n\nHurry.\n\n<think>")


def test_k3_takes_a_null_switch_or_effort_for_none_given(k3):
    assert text_of(k3, HELLO, variables={"thinking": None, "reasoning_effort": None}) == text_of(k3, HELLO)


def test_v32_exp_keeps_its_own_template(tmp_path):
    markers = [*V32_TOKENS, *TOOL_SYNTAXES["deepseekv31"].markers]
    text, form = render(frontend_of(save_tokeniser(tmp_path, published("deepseekv3_v6"), markers)), ROUND, USE)
    assert form.syntax is TOOL_SYNTAXES["deepseekv31"]
    assert form.syntax.write([("find_train", OSLO)]) in text


@each_family
def test_a_clients_text_never_becomes_a_control_token(request, family):
    frontend = request.getfixturevalue(family)
    added = frontend.tokenizer.added_tokens

    def controls_with(text):
        parts = [{"type": "text", "text": text[:4]}, {"type": "text", "text": text[4:]}]
        turn = {"content": text, "reasoning": text, "tool_calls": [call("a", text, {text: text, "list": [text]})]}
        messages = [
            {"role": "system", "content": text},
            {"role": "user", "content": parts, "name": text},
            {"role": "assistant", **turn},
            {"role": "tool", "tool_call_id": "a", "content": text},
        ]
        use = ToolUse.parse([tool("act", **{text: {"description": text}})])
        chat = chat_of(messages, use, thinking=True, output=StructuredOutputsParams(json={"title": text}))
        return [token for token in frontend.encode_chat(chat).tokens if token in added.values()]

    assert controls_with("".join(K3_SPECIAL) + "".join(V32_TOKENS)) == controls_with("a")


@pytest.mark.parametrize("family", ["k3", "v32"])
def test_a_result_without_its_call_and_an_unparsed_answer_are_shown(request, family):
    frontend = request.getfixturevalue(family)
    assert "<tool_response>\nNoon\n</tool_response>" in text_of(frontend, ROUND[2:])
    unparsed = {"k3": xtml("Hm.[/think][response]Hi.[/response][/message]"), "v32": "Hm.</think>Hi."}[family]

    def after(**answer):
        return text_of(frontend, [*HELLO, {"role": "assistant", **answer}], thinking=True)

    assert after(content=unparsed) == after(content="Hi.", reasoning="Hm.")


@each_family
@pytest.mark.parametrize(
    ("messages", "settings", "words"),
    [
        ([{"role": "narrator", "content": "Hi"}], {}, "no role 'narrator'"),
        (HELLO, {"continue_final_message": True}, "can continue only"),
        ([{"role": "user", "content": "\udfff"}], {}, "not valid Unicode"),
        ([{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"a": {1}}}}]}], {}, "not JSON"),
    ],
)
def test_a_bad_chat_is_refused(request, family, messages, settings, words):
    with pytest.raises(BadInputError, match=words):
        text_of(request.getfixturevalue(family), messages, **settings)


def test_k3_refuses_an_effort_that_it_lacks_and_a_schema_that_is_no_json(k3):
    for variables in ({"thinking_effort": "medium"}, {"reasoning_effort": "great"}):
        with pytest.raises(BadInputError, match="Choose low, high, max"):
            text_of(k3, HELLO, variables=variables)
    with pytest.raises(BadInputError, match="schema is not JSON"):
        text_of(k3, HELLO, output=StructuredOutputsParams(json="{"))


@each_family
def test_a_conversation_costs_no_more_than_its_length(request, family):
    frontend = request.getfixturevalue(family)

    def cost(count):
        messages = [*HELLO, *rounds(count), *rounds(1, calls=count), *HELLO * count]
        return calls_made_by(lambda: frontend.encode_chat(chat_of(messages)))

    assert cost(120) < 2.1 * cost(60)
    with pytest.raises(TooLongError):
        frontend.encode_chat(chat_of([{"role": "user", "content": "word " * 100_000}]), most=500)
