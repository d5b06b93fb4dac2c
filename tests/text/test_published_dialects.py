"""Chats with the templates that gpt-oss, Gemma 4 and the newer Qwens publish."""

import json
from itertools import pairwise, takewhile

import pytest
from transformers import AutoTokenizer

from snugllm import LLM, BadInputError, SamplingParams
from snugllm.scheduler import prefix_cache
from snugllm.text.dialects import harmony
from snugllm.text.dialects.form import ChannelForm
from snugllm.text.dialects.syntaxes import TOOL_SYNTAXES
from snugllm.text.templates.shortcuts import with_shortcuts
from snugllm.text.tools import ToolUse
from tests.support.answers import calls_made_by
from tests.support.chats import chat_of
from tests.support.templates import published, save_published
from tests.support.tokenisers import END, frontend_of, save_talker
from tests.support.tools import TOOLS, tool
from tests.text.test_chat import HELLO, HISTORY, USE, call, render

pytestmark = pytest.mark.hub

# Each template's syntax of calls, and the state of the reasoning by default, with thinking on and with it off.
# Qwen3-Next has the templates of Qwen3's 2507 models.
TAGGED = {
    "gemma4_v5": ("gemma4", "possible", "possible", "possible"),  # E2B and E4B
    "gemma4_v6": ("gemma4", "closed", "possible", "closed"),  # as first released
    "gemma4_v9": ("gemma4", "closed", "possible", "closed"),
    "gemma4_v10": ("gemma4", "closed", "possible", "closed"),
    "qwen3_5_think": ("qwen3_coder", "open", "open", "closed"),
    "qwen3_5_nothink": ("qwen3_coder", "closed", "open", "closed"),
    "qwen3_6_v2": ("qwen3_coder", "open", "open", "closed"),
    "qwen3_8_v2": ("qwen3_coder", "open", "open", "closed"),
    "qwen3_instruct_2507": ("hermes", None, None, None),
    "qwen3_thinking_2507": ("hermes", "open", "open", "open"),
    "qwen3_coder_next": ("qwen3_coder", None, None, None),
}
each_template = pytest.mark.parametrize("name", ["gptoss", *TAGGED])


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: save_published(tmp_path_factory.mktemp(name), name) for name in ("gptoss", *TAGGED)}


@pytest.fixture(scope="module")
def frontends(folders):
    return {name: frontend_of(folder) for name, folder in folders.items()}


@pytest.mark.parametrize("name", TAGGED)
def test_the_template_chooses_the_syntaxes(frontends, name):
    syntax, *states = TAGGED[name]
    forms = [render(frontends[name], HELLO, USE, thinking=thinking)[1] for thinking in (None, True, False)]
    assert [form.reasoning for form in forms] == states
    assert forms[0].syntax is TOOL_SYNTAXES[syntax]


@each_template
def test_a_plain_round_of_tools_gets_the_prompt_of_transformers(folders, frontends, name):
    theirs = AutoTokenizer.from_pretrained(folders[name])
    function = {"name": "find_train", "arguments": {"to": "Oslo"}}
    messages = [
        *HISTORY[:2],
        {"role": "assistant", "content": "", "tool_calls": [{"id": "a", "type": "function", "function": function}]},
        HISTORY[3],
    ]
    prompt = frontends[name].encode_chat(chat_of(messages, USE))
    assert prompt.tokens == theirs.apply_chat_template(messages, TOOLS, add_generation_prompt=True)["input_ids"]
    assert frontends[name].start(prompt, SamplingParams())[0].job.in_tool_loop
    assert not render(frontends[name], HELLO)[1].in_tool_loop


@each_template
def test_all_of_a_history_is_shown(frontends, name):
    late = [{"role": "developer", "content": "Use metres."}, {"role": "user", "content": "And back?"}]
    text, _ = render(frontends[name], [*HISTORY[:4], *late, *HISTORY[4:]], USE, thinking=True)
    parts = ["Two to Oslo.", "Sold out", "And back?", "Once more.", "Bodø, Oslo", "At noon"]
    places = [text.index(part) for part in parts]
    assert places == sorted(places)
    assert all(text.count(part) == 1 for part in ("Be brief.", "Use metres.", "Does find_train.", *parts))
    assert text.count("Bodø") == 2
    assert ("Try elsewhere." in text) == (name not in ("gemma4_v6", "qwen3_instruct_2507", "qwen3_coder_next"))


def test_gpt_oss_gets_each_call_with_its_own_result(frontends):
    text, form = render(frontends["gptoss"], HISTORY, USE)
    assert form == ChannelForm(USE, reads_calls=True, in_tool_loop=True)
    assert text.endswith(
        "<|start|>assistant<|channel|>analysis<|message|>Try elsewhere.\n\nOnce more.<|end|>"
        "<|start|>assistant to=functions.list_stations<|channel|>commentary json<|message|>{}<|call|>"
        '<|start|>functions.list_stations to=assistant<|channel|>commentary<|message|>"Bodø, Oslo"<|end|>'
        '<|start|>assistant to=functions.find_train<|channel|>commentary json<|message|>{"to": "Bodø"}<|call|>'
        '<|start|>functions.find_train to=assistant<|channel|>commentary<|message|>"At noon"<|end|><|start|>assistant'
    )
    renamed = [{key.replace("reasoning", "thinking"): value for key, value in each.items()} for each in HISTORY]
    assert render(frontends["gptoss"], renamed, USE)[0] == text
    without_ids = [{key: value for key, value in message.items() if key != "tool_call_id"} for message in HISTORY]
    without_ids[-2:] = without_ids[:-3:-1]
    assert render(frontends["gptoss"], without_ids, USE)[0] == text


@pytest.mark.parametrize(("name", "ending"), [("gemma4_v9", ""), ("gemma4_v10", "<|channel>thought\n")])
def test_gemmas_turn_stays_open_after_calls_that_had_a_remark(frontends, name, ending):
    text, form = render(frontends[name], HISTORY, USE, thinking=True)
    assert text.endswith(f'<|"|>At noon<|"|>}}<tool_response|>{ending}')
    assert form.reasoning == ("open" if ending else "possible")


@pytest.mark.parametrize(
    ("name", "settings", "shown"),
    [
        ("gptoss", {}, "Reasoning: medium"),
        ("gptoss", {"thinking": True}, "Reasoning: medium"),
        ("gptoss", {"thinking": False}, "Reasoning: low"),
        ("gptoss", {"thinking": False, "variables": {"reasoning_effort": "high"}}, "Reasoning: high"),
        ("gptoss", {"variables": {"reasoning_effort": "minimal"}}, "Reasoning: low"),
        ("gptoss", {"variables": {"reasoning_effort": "max"}}, "Reasoning: high"),
        ("qwen3_8_v2", {"variables": {"reasoning_effort": "high"}}, "is set to xhigh"),
        ("qwen3_8_v2", {"variables": {"reasoning_effort": "minimal"}}, "is set to low"),
    ],
)
def test_a_model_gets_the_nearest_effort_that_it_knows(frontends, name, settings, shown):
    assert shown in render(frontends[name], HELLO, **settings)[0]
    with pytest.raises(BadInputError, match="medium"):
        render(frontends[name], HELLO, variables={"reasoning_effort": "heroic"})


@each_template
def test_the_schemas_that_clients_send_are_shown(frontends, name):
    properties = {
        "size": {"type": "integer", "enum": [1, 2], "default": 1},
        "mode": {"oneOf": [{"type": "string"}, {"type": "null"}], "default": None},
        "note": {"type": ["string", "null"]},
        "pair": {"type": "array", "items": [{"type": "string"}, {"$ref": "#"}]},
        "table": {"type": "object", "additionalProperties": {"type": "number"}},
        "anything": {},
    }
    text, _ = render(frontends[name], HELLO, ToolUse.parse([tool("act", **properties)]))
    assert all(key in text for key in properties)


@each_template
def test_a_clients_text_never_becomes_a_control_token(frontends, name):
    frontend = frontends[name]
    controls = {frontend.tokenizer.added_tokens[token] for token in frontend.tokenizer.control_tokens}

    def chat(text):
        function = {"name": "f", "description": text, "parameters": {"properties": {text: {"type": "string"}}}}
        calls = [call(call_id, "f", {text: [text]}) for call_id in "ab"]
        messages = [
            {"role": "system", "content": text},
            {"role": "user", "content": text},
            {"role": "assistant", "reasoning": text, "content": text, "tool_calls": calls},
            *({"role": "tool", "tool_call_id": call_id, "content": text} for call_id in "ab"),
        ]
        return frontend.encode_chat(chat_of(messages, ToolUse.parse([{"function": function}]))).tokens

    spelt = "".join(frontend.tokenizer.control_tokens) + "<|channel|>final<|message|>"
    assert [token for token in chat(spelt) if token in controls] == [token for token in chat("@") if token in controls]
    assert frontend.decode(chat(spelt)) == frontend.decode(chat("@")).replace("@", spelt)


@each_template
def test_a_template_never_finishes_a_control_token_that_a_clients_text_begins(frontends, name):
    frontend = frontends[name]
    controls = {frontend.tokenizer.added_tokens[token] for token in frontend.tokenizer.control_tokens}

    def controls_with(beginning):
        messages = [
            *HELLO,
            {"role": "assistant", "content": f"{beginning} "},
            {"role": "assistant", "content": ">"},
            {"role": "assistant", "tool_calls": [call("a", beginning, {beginning: 1})]},
            {"role": "tool", "tool_call_id": "a", "content": "Done"},
        ]
        return [token for token in frontend.encode_chat(chat_of(messages)).tokens if token in controls]

    assert controls_with(END[:-1]) == controls_with("a")


@pytest.mark.parametrize("name", ["gemma4_v5", "gemma4_v10"])
def test_gemma_is_shown_a_result_that_does_not_follow_its_call(frontends, name):
    text, _ = render(frontends[name], [*HISTORY[:3], *HELLO, *HISTORY[3:]], USE)
    assert "<tool_response>\nSold out\n</tool_response>" in text
    assert 'response:find_train{value:<|"|>At noon' in text


def rounds(count, calls=1):
    ids = [f"call{number}" for number in range(calls)]
    made = [{"id": each, "type": "function", "function": {"name": f"do_{each}", "arguments": {}}} for each in ids]
    results = [{"role": "tool", "tool_call_id": each, "content": "Done"} for each in ids]
    return [{"role": "assistant", "content": "", "thinking": "Hm.", "tool_calls": made}, *results] * count


def assert_cost_follows_length(frontend, length):
    def cost(count):
        messages = [*HELLO, *rounds(count), *rounds(1, calls=count), *HELLO * count]
        return calls_made_by(lambda: frontend.encode_chat(chat_of(messages)))

    cost(1)  # This has the trials of the template.
    assert cost(2 * length) < 2.1 * cost(length)


@pytest.mark.parametrize("name", ["gptoss", "gemma4_v5", "gemma4_v9", "gemma4_v10"])
def test_a_conversation_costs_no_more_than_its_length(frontends, name):
    assert_cost_follows_length(frontends[name], 60)


@pytest.mark.parametrize("name", ["gptoss", "gemma4_v5", "gemma4_v9", "gemma4_v10"])
def test_shortcuts_leave_the_prompt_as_it_is(folders, name):
    tokenizer = AutoTokenizer.from_pretrained(folders[name])
    answer = {"role": "assistant", "content": "Yes."}
    messages = [*HELLO, *rounds(2), answer, answer, *HELLO, *rounds(1, calls=3), answer, *HELLO, *rounds(2, calls=2)]
    tools = [*TOOLS, tool("act", ["trip"], trip=TOOLS[0]["function"]["parameters"], note={"type": "string"})]
    sources = [published(name), with_shortcuts(published(name))]
    assert sources[0] != sources[1]
    for end in range(1, len(messages) + 1):
        theirs, ours = (
            tokenizer.apply_chat_template(messages[:end], tools, chat_template=source, tokenize=False)
            for source in sources
        )
        assert ours == theirs


def test_a_name_that_every_result_would_repeat_has_a_limit(frontends):
    with pytest.raises(BadInputError, match="512 characters"):
        render(frontends["gptoss"], [*HELLO, {"role": "assistant", "tool_calls": [call("a", "f" * 513, {})]}])


def test_an_unparsed_answer_with_an_endless_header_is_read_once():
    """Trying each length of the channel's name would take hours."""
    answer = "<|channel|>" + "a" * 1_000_000
    assert harmony.split(answer) == ("", answer)


@pytest.mark.parametrize(
    ("name", "unparsed"),
    [
        ("gptoss", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Hi."),
        ("gemma4_v10", "<|channel>thought\nHm.\n<channel|>Hi."),
        ("qwen3_8_v2", "Hm.\n</think>\n\nHi."),
    ],
)
def test_an_unparsed_answer_goes_back_as_a_parsed_one_would(frontends, name, unparsed):
    def after(**answer):
        return render(frontends[name], [*HELLO, {"role": "assistant", **answer}, *HELLO])[0]

    assert after(content=unparsed) == after(content="Hi.", reasoning="Hm.")


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("gptoss", ["<|return|>", "<|call|>"]),
        ("gemma4_v10", [END, "<turn|>", "<|tool_response>"]),
        ("qwen3_5_think", [END, "<|im_end|>"]),
    ],
)
def test_a_turn_ends_at_its_own_tokens_whatever_the_files_name(tmp_path, name, ends):
    (named,) = frontend_of(save_published(tmp_path, name)).encode(END)
    for file in ("config.json", "generation_config.json"):
        (tmp_path / file).write_text(json.dumps({"eos_token_id": named}))
    frontend = frontend_of(tmp_path)
    assert frontend.start("a", SamplingParams())[0].job.stop_token_ids == set(frontend.encode("".join(ends)))


@each_template
@pytest.mark.parametrize("thinking", [False, True])
def test_the_next_prompt_keeps_all_but_the_last_few_tokens(frontends, name, thinking):
    """The prefix cache takes its snapshot before those. A real vocabulary has tokens for the words among them."""
    frontend = frontends[name]
    answer = {"role": "assistant", "content": "Yes.", "reasoning": "Hm." if thinking else None}
    messages = [*HELLO, answer, *HELLO, *HISTORY[2:]]
    chats = [chat_of(messages[:end], USE, thinking=thinking) for end in (1, 3, 5, len(messages))]
    for earlier, later in pairwise(frontend.encode_chat(chat).tokens for chat in chats):
        shared = list(takewhile(lambda pair: pair[0] == pair[1], zip(earlier, later, strict=False)))
        lost = frontend.decode(earlier[len(shared) :])
        assert len(frontend.encode(lost.replace("thought", "t"))) <= prefix_cache._UNSTABLE_TAIL, lost


@pytest.mark.parametrize("name", ["gptoss", "gemma4_v10", "qwen3_5_think"])
def test_a_model_with_random_weights_is_made_to_call_and_to_end_its_turn(tmp_path, name):
    """The bias is for what closes the reasoning, a string and the call."""
    frontend = frontend_of(save_published(save_talker(tmp_path), name))
    closers = [END, "</think>", "<channel|>", '"', '<|"|>', "}"]
    bias = {tokens[0]: 20 for tokens in map(frontend.encode, closers) if len(tokens) == 1}
    tools = [tool("act", ["to"], to={"enum": ["Oslo", "Bodø"]})]
    with LLM(str(tmp_path), device="cpu", max_model_len=2048, max_num_seqs=1) as llm:
        params = SamplingParams(seed=0, max_tokens=400, logit_bias=bias)
        switch = {"enable_thinking": True}
        choice = {"function": {"name": "act"}}
        (result,) = llm.chat(HELLO, params, tools=tools, tool_choice=choice, chat_template_kwargs=switch)
    (output,) = result.outputs
    (made,) = output.message["tool_calls"]
    assert json.loads(made["function"]["arguments"]) in ({"to": "Oslo"}, {"to": "Bodø"})
    assert output.finish_reason == "stop"


def test_parsers_go_by_other_engines_names_and_harmony_does_not_mix_with_tags(folders):
    def form_with(name, **options):
        return render(frontend_of(folders[name], **options), HELLO, USE)[1]

    for calls, reasoning in [("openai", "openai_gptoss"), ("gpt-oss", "gpt-oss")]:
        assert form_with("gptoss", tool_call_parser=calls, reasoning_parser=reasoning) == form_with("gptoss")
    assert form_with("gemma4_v10", tool_call_parser="gemma4", reasoning_parser="gemma4") == form_with("gemma4_v10")
    assert not form_with("gptoss", reasoning_parser="none").reads_reasoning
    with pytest.raises(BadInputError, match="--tool-call-parser"):
        form_with("gptoss", tool_call_parser="none", reasoning_parser="none")
    with pytest.raises(BadInputError, match="mix tags"):
        form_with("gptoss", tool_call_parser="hermes")
