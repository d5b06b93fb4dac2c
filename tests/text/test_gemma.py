"""Gemma 4's thoughts and values are read and forced. The tests of every syntax cover the rest of its calls."""

import json
from dataclasses import replace

import pytest

from snugllm.text.dialects.form import TagForm
from snugllm.text.dialects.syntaxes import reasoning_syntax, tool_syntax
from snugllm.text.tools import ToolUse
from tests.support.answers import TEXT, USE, encode, generate, plainly, read, result_of
from tests.support.grammars import allows, answer_to
from tests.support.templates import GEMMA_TOKENS
from tests.support.tokenisers import frontend_of, save_tokeniser
from tests.support.tools import CALLS, OSLO, tool

FORM = TagForm("possible", tool_syntax("gemma4"), USE, thoughts=reasoning_syntax("gemma4"))
THOUGHT = "<|channel>thought\nHm.\n<channel|>"
CALL = CALLS["gemma4"]
TRAIN = [("find_train", OSLO)]


def call_of(arguments):
    """Return a call, in whose arguments a backtick stands for the marker of strings."""
    return "<|tool_call>call:save" + arguments.replace("`", '<|"|>') + "<tool_call|>"


@pytest.mark.parametrize(
    ("state", "text", "result"),
    [
        ("possible", f"{THOUGHT}Wait.{CALL}{CALL}", ("Hm.", "Wait.", TRAIN * 2)),
        ("possible", "<|channel>thought\n<channel|>Yes.", ("", "Yes.", [])),
        ("possible", "<|channel>thoughtful<channel|>Yes.", ("thoughtful", "Yes.", [])),
        ("possible", f"<|channel>thought\nHm.{CALL}", ("Hm.", "", TRAIN)),
        ("possible", "<think>a</think>", ("", "<think>a</think>", [])),
        ("open", "thought it so.<channel|>Yes.", ("thought it so.", "Yes.", [])),
        ("open", f"{THOUGHT}Yes.", ("Hm.", "Yes.", [])),
        ("closed", f"{THOUGHT}Yes.", ("Hm.", "Yes.", [])),
        ("closed", "It ends at <channel|>.", ("", "It ends at <channel|>.", [])),
    ],
)
def test_thoughts_have_a_channel_whose_name_is_no_part_of_them(state, text, result):
    for markers in (GEMMA_TOKENS, []):
        form = replace(FORM, reasoning=state)
        assert read(form, text, markers=markers) == result
        assert "".join(generate(form, text, markers=markers).texts) == text


VALUES = {
    "{a:[1,-2.5e3,true,null,[],{}],b:{c:{d:``}}}": {"a": [1, -2500, True, None, [], {}], "b": {"c": {"d": ""}}},
    '{text:`"a" \\n\n{b:[1,2]}, c:`,n:`2`}': {"text": '"a" \\n\n{b:[1,2]}, c:', "n": "2"},
    "{New York:1,größe:2,$top:3,a[0]:4}": {"New York": 1, "größe": 2, "$top": 3, "a[0]": 4},
    "{a:[`x`,`y`,false,{b:`z`}]}": {"a": ["x", "y", False, {"b": "z"}]},
}
LOOSE_VALUES = {
    "{xml:lang:`no`,`a,b`:None}": {"xml:lang": "no", "a,b": None},
    "{text:`The ` marker, and `this`, too`}": {"text": 'The <|"|> marker, and <|"|>this<|"|>, too'},
}


@pytest.mark.parametrize(("written", "meant"), (VALUES | LOOSE_VALUES).items())
def test_values_become_json(written, meant):
    assert read("gemma4", call_of(written)) == ("", "", [("save", meant)])


def test_a_string_streams_and_one_that_never_ends_does_not_look_finished():
    assert result_of(generate("gemma4", CALL.partition("lo")[0], ending=None)).calls == [("find_train", '{"to":"Os')]
    for broken in ("{text:`a}", "{text:`a`},path:`b`}"):
        assert not generate("gemma4", call_of(broken)).ends_in_calls


@pytest.fixture(scope="module")
def frontend(tmp_path_factory):
    return frontend_of(save_tokeniser(tmp_path_factory.mktemp("gemma"), markers=GEMMA_TOKENS))


def forced(**properties):
    function = tool("save", **properties)["function"] | {"strict": True}
    function["parameters"]["additionalProperties"] = not properties
    return replace(FORM, tools=ToolUse.parse([{"function": function}], "required"))


@pytest.mark.parametrize(("written", "meant"), VALUES.items())
def test_a_grammar_allows_thoughts_and_then_any_values(frontend, written, meant):
    answer = answer_to(frontend, forced(), frontend.encode(THOUGHT + call_of(written)))
    assert (answer.reasoning, json.loads(answer.calls[0].arguments)) == ("Hm.", meant)


def test_a_forced_string_holds_its_own_marker_in_plain_tokens(frontend):
    text = call_of(f"{{text:`{plainly(CALL)}<channel|>`}}")
    (call,) = answer_to(frontend, forced(text=TEXT), encode(frontend, text)).calls
    assert json.loads(call.arguments) == {"text": f"{CALL}<channel|>"}


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"type": "string", "maxLength": 3}, ['`"\n\\`', "``"], ["`abcd`", '"a"', "a"]),
        ({"type": "string", "pattern": r'^"\w+"\n$'}, ['`"a"\n`'], ['`\\"a\\"\\n`', "`a`"]),
        ({"enum": ["a", "a b", 1]}, ["`a`", "`a b`", "1"], ["`1`", "a", "`b`"]),
        ({"items": {"enum": ["a", "ab", 1]}, "uniqueItems": True}, ["[`ab`,1,`a`]"], ["[`a`,`a`]", "[a]"]),
        ({"properties": {"a:b": TEXT}, "required": ["a:b"]}, ["{`a:b`:`c`}"], ["{}", "{`a:b`:1}"]),
    ],
)
def test_a_forced_value_fits_its_schema(frontend, schema, right, wrong):
    for value in (*right, *wrong):
        assert allows(frontend, forced(v=schema), call_of(f"{{v:{value}}}")) == (value in right), value


def test_a_format_begins_after_the_thoughts(frontend):
    form = TagForm("possible", thoughts=FORM.thoughts)
    answer = answer_to(frontend, form, frontend.encode(THOUGHT + '{"a": 1}'), json_object=True)
    assert (answer.reasoning, answer.content) == ("Hm.", '{"a": 1}')
    assert not allows(frontend, form, f"{THOUGHT}Yes.", json_object=True)
