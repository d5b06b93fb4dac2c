"""Reasoning and tool calls are read in every syntax and however the text is cut."""

import json

import pytest

from snugllm.text.dialects.form import TagForm
from snugllm.text.dialects.syntaxes import TOOL_SYNTAXES
from snugllm.text.parsing.scanner import Scanner
from snugllm.text.parsing.tags import TagParser
from snugllm.text.pieces import Answer
from snugllm.text.tools import ToolUse
from tests.support.tools import CALLS, OSLO, TOOLS, tool

each_syntax = pytest.mark.parametrize("name", TOOL_SYNTAXES)

TYPED = tool(
    "typed",
    text={"type": "string"},
    count={"type": "integer"},
    flag={"type": "boolean"},
    items={"type": "array"},
    maybe={"anyOf": [{"type": "string"}, {"type": "null"}]},
    level={"enum": [1, 2]},
    place={"$ref": "#/$defs/place"},
)
TYPED["function"]["parameters"]["$defs"] = {"place": {"type": "object"}}
USE = ToolUse.parse([*TOOLS, TYPED])


def parser_of(name, reasoning="possible", use=USE):
    return TagParser(TagForm(reasoning, TOOL_SYNTAXES[name], use))


def parse(name, deltas, reasoning="possible", *, cut_off=False, use=USE):
    """Return the reasoning, the content, and each call's name and arguments."""
    parser = parser_of(name, reasoning, use)
    pieces = [piece for delta in deltas for piece in parser.push(delta)] + parser.finish(cut_off=cut_off)
    answer = Answer.of(pieces)
    assert len({call.id for call in answer.calls}) == len(answer.calls)
    return answer.reasoning, answer.content, [(call.name, call.arguments) for call in answer.calls]


def read(name, text, *settings, **options):
    """Parse a text whole and by characters, which must agree, and decode the arguments."""
    reasoning, content, calls = whole = parse(name, [text], *settings, **options)
    assert parse(name, text, *settings, **options) == whole
    return reasoning, content, [(tool_name, json.loads(arguments)) for tool_name, arguments in calls]


@each_syntax
def test_a_call_is_read_and_written_as_the_family_does(name):
    text = f"\n<think>\nNeed the timetable.\n</think>\n\nOne moment.\n{CALLS[name]}\n"
    expected = parse(name, [text])
    assert read(name, text) == ("Need the timetable.", "One moment.", [("find_train", OSLO)])
    assert all(parse(name, [text[:at], text[at:]]) == expected for at in range(len(text)))
    assert TOOL_SYNTAXES[name].write([("find_train", OSLO)]) == CALLS[name]


@each_syntax
def test_an_answer_cut_off_anywhere_is_a_start_of_the_whole(name):
    text = f"<think>Hm.</think>Wait.{CALLS[name]}"
    arguments = parse(name, [text])[2][0][1]
    for end in range(len(text)):
        reasoning, content, calls = parse(name, [text[:end]], cut_off=True)
        if calls:
            assert (reasoning, content) == ("Hm.", "Wait.")
        else:  # What has not become a marker or a call is text.
            assert reasoning + content == text[:end].replace("<think>", "").replace("</think>", "")
        for tool_name, partial in calls:
            assert tool_name == "find_train"
            assert arguments.startswith(partial)


@each_syntax
@pytest.mark.parametrize("key", ["text", "items"])
def test_a_megabyte_streams_and_nothing_piles_up(name, key, monkeypatch):
    line = 'print("<b>a line of a file that an agent writes, with enough in it to look like one</b>")\n'
    lines = [line] * (2**20 // len(line) + 1)
    value = "".join(lines) if key == "text" else ["".join(lines)]
    text = TOOL_SYNTAXES[name].write([("typed", {key: value})])
    parser = parser_of(name)
    pieces = []
    feed = Scanner.feed
    held = []
    monkeypatch.setattr(Scanner, "feed", lambda self, more: (feed(self, more), held.append(len(self._text))))
    for start in range(0, len(text), 1000):
        pieces += parser.push(text[start : start + 1000])
        assert pieces[-1].kind == "arguments"
    assert len(pieces) > 1000
    assert max(held) < 1100  # So each character is scanned about once.
    assert json.loads(Answer.of(pieces + parser.finish(cut_off=False)).calls[0].arguments) == {key: value}


@each_syntax
def test_calls_without_arguments_and_in_parallel(name):
    calls = [("list_stations", {}), ("find_train", OSLO), ("list_stations", {})]
    assert read(name, TOOL_SYNTAXES[name].write(calls)) == ("", "", calls)
    first_only = ToolUse.parse(TOOLS, parallel=False)
    assert read(name, TOOL_SYNTAXES[name].write(calls), use=first_only) == ("", "", calls[:1])
    assert read(name, "No. " + CALLS[name], use=ToolUse.parse(TOOLS, "none")) == ("", "No.", [])


@each_syntax
def test_a_call_ends_unclosed_reasoning(name):
    assert read(name, f"Look it up.\n{CALLS[name]}", "open") == ("Look it up.", "", [("find_train", OSLO)])


@pytest.mark.parametrize("name", ["glm45", "glm47", "qwen3_coder", "granite", "hermes"])
def test_an_opener_in_prose_is_no_call(name):
    text = "I could use <tool_call> tags here.</think>Not <tool_call> this time."
    assert read(name, text, "open") == ("I could use <tool_call> tags here.", "Not <tool_call> this time.", [])


@pytest.mark.parametrize(
    ("state", "text", "cut_off", "reasoning", "content"),
    [
        ("open", "<think>\nHm\n</think>\n\nYes\n", False, "Hm", "Yes\n"),
        ("open", "Yes", False, "Yes", "Yes"),
        ("open", "Hm", True, "Hm", ""),
        ("open", "Hm</think>Yes</think>", False, "Hm", "Yes</think>"),
        ("closed", "\nYes", False, "", "Yes"),
        ("possible", "  a < b <", False, "", "  a < b <"),
        (None, "<think>a</think>", False, "", "<think>a</think>"),
    ],
)
def test_reasoning(state, text, cut_off, reasoning, content):
    assert read("hermes", text, state, cut_off=cut_off) == (reasoning, content, [])


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("text", "007", "007"),
        ("text", '"quoted"', '"quoted"'),
        ("count", " 7 ", 7),
        ("count", "seven", "seven"),
        ("count", "NaN", "NaN"),
        ("count", "None", None),
        ("flag", "True", True),
        ("maybe", "null", None),
        ("maybe", "12", "12"),
        ("level", "2", 2),
        ("place", "{'a': [True, '" + "b" * 80 + "']}", {"a": [True, "b" * 80]}),
        ("unknown", "[1]", [1]),
        ("unknown", "[link](" + "a" * 80 + ")", "[link](" + "a" * 80 + ")"),
    ],
)
def test_bare_values_take_their_type_from_the_schema(key, written, value):
    for name in ("glm47", "qwen3_coder", "minimax_m2"):
        assert read(name, TOOL_SYNTAXES[name].write([("typed", {key: written})]))[2] == [("typed", {key: value})]


_KIMI = "<|tool_calls_section_begin|> <|tool_call_begin|> {} <|tool_call_argument_begin|> {} <|tool_call_end|>"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", '<tool_call>{"arguments":{"to":"Oslo","seats":2},"name":"find_train"}</tool_call>'),
        ("hermes", "<tool_call>" + json.dumps({"name": "find_train", "arguments": json.dumps(OSLO)})),
        ("hermes", '<tool_call>{"name": "find_train", "parameters": {"to": "Oslo", "seats": 2}\n</tool_call>'),
        ("granite", "<|tool_call|> " + json.dumps([{"id": [1], "name": "find_train", "arguments": OSLO}], indent=4)),
        ("kimi_k2", _KIMI.format("find_train:7", json.dumps(OSLO))),
        ("kimi_k2", _KIMI.format("3", json.dumps(OSLO))),
        ("glm47", CALLS["glm45"].removesuffix("</arg_value>\n</tool_call>")),
        ("qwen3_coder", CALLS["qwen3_coder"].replace("</parameter>\n", "")),
        ("deepseekv3", CALLS["deepseekv3"].replace("```json", "").replace("```", "")),
    ],
)
def test_liberties_that_models_take(name, text):
    assert read(name, text) == ("", "", [("find_train", OSLO)])


def test_kimis_ids_count_across_the_conversation():
    parser = TagParser(TagForm(None, TOOL_SYNTAXES["kimi_k2"], USE, earlier_calls=3))
    answer = Answer.of(parser.push(_KIMI.format("functions.a.b-c:0", "{}") * 2) + parser.finish(cut_off=False))
    assert [call.id for call in answer.calls] == ["functions.a.b-c:3", "functions.a.b-c:4"]
    assert answer.calls[0].name == "a.b-c"
