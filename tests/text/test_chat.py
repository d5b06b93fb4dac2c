"""Chats become the right prompts, with the templates that the families publish too."""

import json
from dataclasses import replace

import pytest
from transformers import AutoTokenizer

from snugllm import BadInputError
from snugllm.text.dialects.renderer import RenderedChat
from snugllm.text.dialects.syntaxes import TOOL_SYNTAXES
from snugllm.text.tools import ToolUse
from tests.support.chats import chat_of
from tests.support.checkpoints import GRANITE
from tests.support.templates import published
from tests.support.tokenisers import END, frontend_of, save_tokeniser
from tests.support.tools import CALLS, OSLO, TOOLS

USE = ToolUse.parse(TOOLS)
HELLO = [{"role": "user", "content": "Hello"}]


def call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Two to Oslo."},
    {"role": "assistant", "content": None, "tool_calls": [call("a", "find_train", OSLO)]},
    {"role": "tool", "tool_call_id": "a", "content": "Sold out"},
    {
        "role": "assistant",
        "content": "Once more.",
        "reasoning": "Try elsewhere.",
        "tool_calls": [call("b", "list_stations", {}), call("c", "find_train", {"to": "Bodø"})],
    },
    {"role": "tool", "tool_call_id": "c", "content": "At noon"},
    {"role": "tool", "tool_call_id": "b", "content": [{"type": "text", "text": "Bodø, Oslo"}]},
]
SECOND_CALLS = [("list_stations", {}), ("find_train", {"to": "Bodø"})]


def render(frontend, *chat, **settings):
    prompt = frontend.encode_chat(chat_of(*chat, **settings))
    return frontend.decode(prompt.tokens), prompt.form


def assert_shows_history(frontend, name):
    text, form = render(frontend, HISTORY, USE)
    syntax = TOOL_SYNTAXES[name]
    assert (form.syntax, form.earlier_calls) == (syntax, 3)
    parts = ["Two to Oslo.", CALLS[name], "Sold out", "Once more.", syntax.write(SECOND_CALLS, 1), "Bodø, Oslo", "noon"]
    places = ["".join(text.split()).index("".join(part.split())) for part in parts]
    assert places == sorted(places)
    assert all(text.count(part) == 1 for part in ("Be brief.", "Does find_train.", "Does list_stations."))
    return text


@pytest.mark.hub
def test_published_templates_choose_their_syntax_and_show_the_history(tmp_path):
    for template, name, reasoning in [
        ("glm4moe", "glm45", "possible"),
        ("glm4_7", "glm47", "open"),
        ("deepseekv3", "deepseekv3", "open"),  # R1
        ("deepseekv3_v3", "deepseekv3", None),  # V3
        ("deepseekv3_v4", "deepseekv3", None),  # V3-0324
        ("deepseekv3_v5", "deepseekv31", "closed"),
        ("qwen2_5", "hermes", None),
        ("qwen3", "hermes", "possible"),
        ("qwen3_thinking_2507", "hermes", "open"),
        ("qwen3_coder", "qwen3_coder", None),
    ]:
        frontend = frontend_of(save_tokeniser(tmp_path, published(template)))
        text = assert_shows_history(frontend, name)
        assert render(frontend, HELLO)[1].reasoning == reasoning, template
        if reasoning and not name.startswith("deepseek"):
            assert "Try elsewhere." in text
        if template in ("glm4moe", "glm4_7", "deepseekv3_v5", "qwen3"):
            assert render(frontend, HELLO, thinking=False)[1].reasoning == "closed"
            assert render(frontend, HELLO, variables={"enable_thinking": True})[1].reasoning != "closed"


@pytest.mark.hub
def test_no_published_template_of_a_supported_family_is_refused(tmp_path):
    save_tokeniser(tmp_path)
    for name in ("deepseek_r1_distill", "deepseekv3_v6", "glm4_7", "llama3", "llama3_2", "mistral", "qwen2", "smollm2"):
        assert frontend_of(tmp_path, chat_template=published(name)).tokenizer.template.source == published(name)


@pytest.mark.hub
def test_granite_gets_its_calls_back_and_otherwise_the_prompt_of_transformers():
    frontend = frontend_of(GRANITE)
    frontend._vocab_size = 49155
    assert_shows_history(frontend, "granite")
    expected = AutoTokenizer.from_pretrained(GRANITE, local_files_only=True).apply_chat_template(
        HISTORY[:2], TOOLS, add_generation_prompt=True
    )
    assert frontend.encode_chat(chat_of(HISTORY[:2], USE)).tokens == expected["input_ids"]


def test_kimi_gets_ids_of_its_own_kind_back(tmp_path):
    template = """{% if tools %}tool_declare {{ tools | tojson }}{% endif %}{% for m in messages %}
        {{ m.tool_call_id }} {{ m.content }}{% if m.tool_calls %}<|tool_calls_section_begin|>{% for c in m.tool_calls %}
        <|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ c.function.arguments }}<|tool_call_end|>
        {% endfor %}<|tool_calls_section_end|>{% endif %}{% endfor %}"""
    text = assert_shows_history(frontend_of(save_tokeniser(tmp_path, template)), "kimi_k2")
    assert "functions.find_train:2 At noon" in text


def test_tools_are_never_dropped_silently(tmp_path, capsys):
    save_tokeniser(tmp_path, "{% for m in messages if m.role != 'tool' %}{{ m.role }}: {{ m.content }}\n{% endfor %}")
    without_syntax = frontend_of(tmp_path)
    with pytest.raises(BadInputError, match="--tool-call-parser"):
        render(without_syntax, HELLO, USE)
    text, _ = render(without_syntax, HISTORY)
    assert f"{CALLS['hermes']}\nuser: <tool_response>\nSold out" in text
    assert_shows_history(frontend_of(tmp_path, tool_call_parser="Deepseek-V3"), "deepseekv3")
    assert "does not show tools" in capsys.readouterr().err
    with pytest.raises(BadInputError, match="dropped the tool find_train"):
        render(frontend_of(tmp_path, tool_call_parser="hermes", chat_template="{{ messages[-1].content }}"), HELLO, USE)


def test_a_result_whose_call_was_cut_from_the_history_is_shown_where_the_template_would_refuse_it(tmp_path):
    template = """{% for m in messages %}{{ m.content }}{{ m.tool_calls }}
        {% if m.role == 'tool' and not loop.previtem.tool_calls %}{{ raise_exception('No') }}{% endif %}{% endfor %}"""
    text, _ = render(frontend_of(save_tokeniser(tmp_path, template)), [*HELLO, HISTORY[3]])
    assert "<tool_response>\nSold out" in text


def test_a_template_gets_each_message_with_all_its_fields(tmp_path):
    frontend = frontend_of(save_tokeniser(tmp_path, "{{ messages | tojson }}"))
    messages = [
        {"role": "user", "content": "Hello", "name": "Ada"},
        {"role": "assistant", "content": "Wait.", "prefix": True},
        {"role": "assistant", "content": "", **dict.fromkeys(("reasoning", "reasoning_content", "thinking"), "Hm.")},
        {"role": "document", "content": "Oslo is cold.", "source": {"page": 2}},
    ]
    assert json.loads(render(frontend, messages)[0]) == messages


def test_a_dialect_may_render_items_without_a_template(tmp_path):
    frontend = frontend_of(save_tokeniser(tmp_path, template=None), reasoning_parser="qwen3")

    class Lines:
        def require_usable(self):
            pass

        def render(self, chat, *, most):
            text = "\n".join(item.text for item in chat.items) + "<think>"
            return RenderedChat(text, frontend.encode(text))

    frontend.dialect = replace(frontend.dialect, renderer=Lines())
    text, form = render(frontend, HISTORY)
    assert text == "Be brief.\nTwo to Oslo.\n\nSold out\nOnce more.\nBodø, Oslo\nAt noon<think>"
    assert (form.reasoning, form.earlier_calls, form.in_tool_loop) == ("open", 3, True)


def test_a_clients_text_never_becomes_a_control_token(tmp_path):
    frontend = frontend_of(save_tokeniser(tmp_path))
    controls = {frontend.tokenizer.added_tokens[token] for token in frontend.tokenizer.control_tokens}

    def chat(text):
        function = {"name": "f", "description": text, "parameters": {"properties": {text: {}}}}
        messages = [
            {"role": "user", "content": text},
            {"role": "assistant", "reasoning": text, "content": text, "tool_calls": [call("a", "f", {text: text})]},
            {"role": "tool", "content": text},
        ]
        return frontend.encode_chat(chat_of(messages, ToolUse.parse([{"function": function}]))).tokens

    spelt = f"<{END}<|start|>system <think></think><tool_call><｜tool▁sep｜>"
    assert [token for token in chat(spelt) if token in controls] == [token for token in chat("@") if token in controls]
    assert frontend.decode(chat(spelt)) == frontend.decode(chat("@")).replace("@", spelt)


@pytest.mark.parametrize(("template", "role"), [("", "system"), ("{% if 'developer' %}{% endif %}", "developer")])
def test_the_developer_is_the_system_unless_the_template_knows_it(tmp_path, template, role):
    frontend = frontend_of(
        save_tokeniser(tmp_path, template + "{{ messages[0].role }} {{ mood }}{{ messages[0].content }}")
    )
    assert render(frontend, [{"role": "developer", "content": ""}], variables={"mood": "calm"})[0] == f"{role} calm"


@pytest.mark.parametrize("template", ["{{ messages.__class__.__mro__ }}", "{{ messages.append(1) }}"])
def test_templates_run_in_a_sandbox(tmp_path, template):
    with pytest.raises(BadInputError, match="unsafe"):
        render(frontend_of(save_tokeniser(tmp_path, template)), HELLO)


def test_earlier_answers_go_back_even_if_unparsed_or_cut_off(tmp_path):
    frontend = frontend_of(save_tokeniser(tmp_path))
    cut_off = {"id": "a", "function": {"name": "find_train", "arguments": '{"to": "Os'}}
    messages = [*HELLO, {"role": "assistant", "content": "<think>\nHm\n</think>\n\nWait", "tool_calls": [cut_off]}]
    expected = '<think>Hm</think> Wait<tool_call>{"name": "find_train", "arguments": {"to": "Os"}}'
    assert expected in render(frontend, messages)[0]


USELESS = {
    "": "is empty",
    " \n": "is empty",
    "Entry not found": "does not show",
    "{% for m in messages %}{{ m.role }}: {{ m.text }}{% endfor %}": "does not show",
    "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}": "does not show",
    "{% for m in messages %}{{ m.content }}": "is not valid Jinja",
}


@pytest.mark.parametrize("template", USELESS)
def test_a_given_template_that_shows_no_message_is_refused_by_name(tmp_path, template):
    save_tokeniser(tmp_path)
    (tmp_path / "mine.jinja").write_text(template)
    with pytest.raises(BadInputError, match=rf"mine\.jinja {USELESS[template]}"):
        frontend_of(tmp_path, chat_template=str(tmp_path / "mine.jinja"))
    with pytest.raises(BadInputError, match="--chat-template"):
        frontend_of(tmp_path, chat_template=template)


@pytest.mark.parametrize("template", USELESS)
def test_a_models_own_template_that_shows_no_message_refuses_only_chats(tmp_path, template, capsys):
    (save_tokeniser(tmp_path) / "chat_template.jinja").write_text(template)
    frontend = frontend_of(tmp_path)
    assert "Chats will be refused" in capsys.readouterr().err
    with pytest.raises(BadInputError, match=f"The chat template of .* {USELESS[template]}"):
        render(frontend, HELLO)
    assert frontend.decode(frontend.encode("Hello")) == "Hello"
    assert render(frontend_of(tmp_path, chat_template="{{ messages[0].content }}"), HELLO)[0] == "Hello"


@pytest.mark.parametrize("condition", ["messages | length != 1", "messages[0].role != 'system'", "mood is undefined"])
def test_a_template_may_refuse_some_conversations(tmp_path, condition):
    template = "{% if " + condition + " %}{{ raise_exception('No') }}{% endif %}{{ messages[-1].content | upper }}"
    frontend = frontend_of(save_tokeniser(tmp_path), chat_template=template)
    assert render(frontend, [{"role": "system", "content": "Hi"}], variables={"mood": "calm"})[0] == "HI"


def test_a_template_that_shows_only_the_first_message_takes_no_longer_chat(tmp_path):
    frontend = frontend_of(save_tokeniser(tmp_path, "{{ messages[0].content }}"))
    assert render(frontend, HELLO)[0] == "Hello"
    with pytest.raises(BadInputError, match="drops a question"):
        render(frontend, [{"role": "system", "content": "Be brief."}, *HELLO])


def test_a_named_template_that_chats_never_use_may_show_no_message(tmp_path):
    templates = {"default": "{{ messages[-1].content }}", "rag": "{{ documents }}"}
    assert render(frontend_of(save_tokeniser(tmp_path, templates)), HELLO)[0] == "Hello"
