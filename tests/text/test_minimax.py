"""MiniMax-M2 differs from the other families in that several calls share one opener, and names stand in quotes."""

import json

import pytest

from snugllm.text.dialects.syntaxes import TOOL_SYNTAXES, reasoning_syntax, tool_syntax
from snugllm.text.tools import ToolUse
from tests.support.answers import TEXT, generate, read, result_of
from tests.support.chats import chat_of
from tests.support.grammars import answer_to
from tests.support.tokenisers import MINIMAX_MARKERS, MINIMAX_TEMPLATE, frontend_of, save_tokeniser
from tests.support.tools import CALLS, OSLO, TOOLS, tool

NAME = "minimax_m2"
SYNTAX = TOOL_SYNTAXES[NAME]
QUESTION = {"role": "user", "content": "Two to Oslo."}
TWO_CALLS = [("list_stations", {}), ("find_train", OSLO)]
TWO = CALLS[NAME].replace("<invoke", '<invoke name="list_stations">\n</invoke>\n<invoke')


@pytest.fixture(scope="module")
def frontend(tmp_path_factory):
    return frontend_of(save_tokeniser(tmp_path_factory.mktemp("minimax"), MINIMAX_TEMPLATE, MINIMAX_MARKERS))


def test_it_answers_to_the_names_of_both_engines():
    assert tool_syntax("minimax_m2") is tool_syntax("minimax-m2") is SYNTAX
    for name in ("minimax_m2", "minimax_m2_append_think", "minimax", "minimax-append-think"):
        assert reasoning_syntax(name).starts_open


def test_the_template_chooses_the_syntax_and_opens_the_reasoning(frontend):
    prompt = frontend.encode_chat(chat_of([QUESTION], ToolUse.parse(TOOLS), thinking=False))
    assert (prompt.form.syntax, prompt.form.reasoning) == (SYNTAX, "open")


def test_system_messages_that_the_template_would_drop_join_the_first(frontend):
    first = {"role": "system", "content": "Be brief."}
    second = {"role": "developer", "content": "Use metres."}
    for messages in ([first, second, QUESTION], [QUESTION, first, second]):
        text = frontend.decode(frontend.encode_chat(chat_of(messages)).tokens)
        assert text.startswith("<|start|>system\nBe brief.\n\nUse metres.<|end|><|start|>user\nTwo to Oslo.<|end|>")


@pytest.mark.parametrize("strict", [False, True])
def test_a_grammar_allows_a_turn_as_the_template_lays_it_out(frontend, strict):
    tools = [{"function": each["function"] | {"strict": strict}} for each in TOOLS]
    use = ToolUse.parse(tools, "auto" if strict else "required")
    form = frontend.encode_chat(chat_of([QUESTION], use)).form
    answer = answer_to(frontend, form, frontend.encode(f"Hm.\n</think>\n\n\n{TWO}"))
    assert (answer.reasoning, answer.content) == ("Hm.", "")
    assert [(call.name, json.loads(call.arguments)) for call in answer.calls] == TWO_CALLS


def test_a_later_call_of_the_section_streams_as_it_comes():
    text = SYNTAX.write([("find_train", OSLO), ("find_bus", OSLO), ("save", {"text": "half a file"})])
    generation = generate(NAME, text.partition(" a file")[0], markers=MINIMAX_MARKERS, ending=None)
    assert result_of(generation).calls == [("find_train", OSLO), ("find_bus", OSLO), ("save", '{"text": "half')]


@pytest.mark.parametrize(
    ("right", "slip"),
    [
        ("<minimax:tool_call>\n", ""),
        ("\n</minimax:tool_call>", ""),
        ("</invoke>\n<invoke", "</invoke>\n</minimax:tool_call>\n<minimax:tool_call>\n<invoke"),
        ("</invoke>\n", ""),
        ("\n<", "\n    <"),
        ("\n", ""),
    ],
)
def test_the_calls_of_a_section_survive_a_slip(right, slip):
    calls = [("find_train", OSLO), ("find_train", {"to": "Bodø"})]
    assert read(NAME, SYNTAX.write(calls).replace(right, slip), markers=MINIMAX_MARKERS) == ("", "", calls)


def test_a_string_keeps_its_white_space_and_a_key_its_quotes():
    keys = ['a"', "'b'", "c>d", " e "]
    use = ToolUse.parse([tool("act", **dict.fromkeys(keys, TEXT))])
    calls = [("act", dict.fromkeys(keys, "\n  indented\n"))]
    assert read(NAME, SYNTAX.write(calls), use=use) == ("", "", calls)


def test_a_file_may_hold_xml_with_parameters_of_its_own():
    file = '<set>\n  <parameter name="a">1</parameter>\n  <parameter name="b">2</parameter>\n</set>\n'
    for arguments in ({"text": file, "path": "a.xml"}, {"path": "a.xml", "text": file}):
        calls = [("save", arguments)]
        assert read(NAME, SYNTAX.write(calls), markers=MINIMAX_MARKERS) == ("", "", calls)


def test_a_forbidden_call_that_is_repeated_in_its_section_ends_the_answer():
    text = SYNTAX.write([("find_train", OSLO)] * 2).removesuffix(SYNTAX.section_tail)
    generation = generate(NAME, f"No. {text}", use=ToolUse.parse(TOOLS, "none"), ending=None)
    assert generation.finish_reason == "stop"
    assert result_of(generation) == ("", "No.", [])
