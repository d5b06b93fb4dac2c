"""Models' usual slips are read as they were meant, and only where that is certain."""

import json

import pytest

from snugllm.text.dialects.syntaxes import TOOL_SYNTAXES
from snugllm.text.tools import ToolUse
from tests.support.answers import SAVE, TEXT, generate, read
from tests.support.tools import CALLS, OSLO, TOOLS, tool, with_arguments

TRAIN = [("find_train", OSLO)]
JSON = json.dumps(OSLO)
json_syntaxes = pytest.mark.parametrize("name", [name for name, each in TOOL_SYNTAXES.items() if not each.argument])


def kimi(call_id, arguments=JSON):
    return CALLS["kimi_k2"].replace("functions.find_train:0", call_id).replace(JSON, arguments)


@pytest.mark.parametrize(
    ("name", "right", "slip"),
    [
        *((name, "<tool_call>", "") for name in ("glm45", "glm47", "qwen3_coder", "hermes")),
        *((name, "</tool_call>", "") for name in ("glm45", "glm47", "qwen3_coder", "hermes")),
        *((name, "</tool_call>", "</tool_call>\n</tool_call>") for name in ("glm47", "qwen3_coder", "hermes")),
        ("minimax_m2", "<minimax:tool_call>", ""),
        ("minimax_m2", "</minimax:tool_call>", ""),
        ("minimax_m2", "</minimax:tool_call>", "</minimax:tool_call>\n</minimax:tool_call>"),
        ("minimax_m2", "Oslo</parameter>", "Oslo"),
        ("minimax_m2", "2</parameter>", "2"),
        ("minimax_m2", "</invoke>", ""),
        ("minimax_m2", "</invoke>", "</invoke></invoke>"),
        ("minimax_m2", '"', ""),
        ("minimax_m2", '"', "'"),
        ("minimax_m2", '">', ">"),
        ("minimax_m2", 'find_train">', 'find_train"'),
        *((name, "<｜tool▁calls▁begin｜>", "") for name in ("deepseekv3", "deepseekv31")),
        *((name, "<｜tool▁call▁begin｜>", "") for name in ("deepseekv3", "deepseekv31")),
        *((name, "<｜tool▁call▁end｜>", "") for name in ("deepseekv3", "deepseekv31")),
        ("deepseekv3", "```json", "```"),
        ("deepseekv3", "function<｜tool▁sep｜>", ""),
        ("kimi_k2", "<|tool_calls_section_begin|>", ""),
        ("kimi_k2", "<|tool_call_argument_begin|>", " "),
        ("kimi_k2", "<|tool_call_end|>", ""),
        ("kimi_k2", "functions.find_train:0", "functions.find_train"),
        ("kimi_k2", "functions.find_train:0", "functions_find_train_0"),
        ("kimi_k2", "functions.find_train:0", "functionsfind_train12"),
        ("glm47", "<arg_key>to", "to"),
        ("glm47", "<arg_key>to", " to"),
        ("glm47", "<arg_key>seats", "seats"),
        *((name, "<arg_key>", "") for name in ("glm45", "glm47")),
        *((name, "</arg_key>", "") for name in ("glm45", "glm47")),
        *((name, "<arg_value>", "") for name in ("glm45", "glm47")),
        *((name, "</arg_value>", "") for name in ("glm45", "glm47")),
        ("glm47", "</arg_key>", "</arg_key></arg_key>"),
        ("glm47", "2</arg_value>", "2</arg_value></arg_value>"),
        ("qwen3_coder", "Oslo\n</parameter>", "Oslo"),
        ("qwen3_coder", "</function>\n", ""),
        ("qwen3_coder", "=find_train>", "=find_train"),
        ("qwen3_coder", "=seats>", "=seats"),
        ("qwen3_coder", "\n", ""),
        ("hermes", "<tool_call>", "<tool_call>\n<tool_call>"),
        ("hermes", "}}", "}"),
        ("hermes", "}}", "}}}"),
        ("hermes", '{"name"', '{{"name"'),
        ("hermes", f'"arguments": {JSON}', JSON[1:-1]),
        ("hermes", '"arguments"', '"args"'),
        ("hermes", '"', "'"),
        ("hermes", '{"name": "find_train",', '{"type": "function", "function": {"name": "find_train",'),
        ("gemma4", "<tool_call|>", ""),
        ("gemma4", "<tool_call|>", "<tool_call|><tool_call|>"),
        ("gemma4", "call:", ""),
        ("gemma4", "}", ""),
        ("gemma4", "2}", "2,}}"),
        ("gemma4", '<|"|>', '"'),
        ("gemma4", '<|"|>', ""),
        ("gemma4", ",seats:", ', <|"|>seats<|"|> : '),
        ("gemma4", ",seats:", ', "seats": '),
        ("granite", "[", ""),
        ("granite", "}}]", "}},]"),
    ],
)
def test_a_marker_may_be_missing_or_doubled(name, right, slip):
    assert right in CALLS[name]
    call = CALLS[name].replace(right, slip)
    assert read(name, call) == ("", "", TRAIN)
    assert read(name, f"One moment.\n\n{call}\n{CALLS[name]}") == ("", "One moment.", TRAIN * 2)


@pytest.mark.parametrize("name", ["glm45", "glm47", "qwen3_coder", "hermes", "minimax_m2"])
def test_without_its_opener_only_a_closed_call_of_an_offered_tool_counts(name):
    call = CALLS[name].removeprefix(TOOL_SYNTAXES[name].openers[0]).lstrip()
    assert read(name, f"{CALLS[name]}And:\n{call}") == ("", "And:", TRAIN * 2)
    if not name.startswith("glm"):
        assert read(name, f"So: {call}") == ("", "So:", TRAIN)
    other = call.replace("find_train", "find_bus")
    for text in (other, call.partition("2")[0] + "2", f"```\n{call}\n```", f"{call} is how it looks."):
        assert read(name, text) == ("", text, [])
    strict = ToolUse.parse([{**each, "function": each["function"] | {"strict": True}} for each in TOOLS])
    assert read(name, call, use=strict) == ("", call, [])


@json_syntaxes
@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ('{"to": "a\nb\tc\r\x00\x1b"}', {"to": "a\nb\tc\r\x00\x1b"}),
        (r'{"to": "\d+\.py in C:\users, it\'s \u00e9"}', {"to": "\\d+\\.py in C:\\users, it's é"}),
        ('{"to": ["a", "b",], "seats": 2,\n}', {"to": ["a", "b"], "seats": 2}),
        ('{"to": "a"\n"seats": 2}', {"to": "a", "seats": 2}),
        ('{"to": [{"a": [1', {"to": [{"a": [1]}]}),
        ('{"to": [1, 2}', {"to": [1, 2]}),
        ("""{'to': 'a "b" \\x41', 'seats': [True, None]}""", {"to": 'a "b" A', "seats": [True, None]}),
        ("{to: Oslo, seats: NaN}", {"to": "Oslo", "seats": "NaN"}),
        ('{"to": "echo "a" d["k"]", "seats": 2}', {"to": 'echo "a" d["k"]', "seats": 2}),
        (json.dumps('{"to": "a\nb",}'), {"to": "a\nb"}),
        ("null", {}),
    ],
)
def test_json_is_put_right(name, written, meant):
    text = with_arguments(name, written).replace("find_trainnull", "find_train null")
    assert read(name, text) == ("", "", [("find_train", meant)])


@pytest.mark.parametrize("name", ["glm47", "qwen3_coder", "minimax_m2"])
@pytest.mark.parametrize("length", [1, 100])
def test_json_in_a_bare_value_is_put_right(name, length):
    text = TOOL_SYNTAXES[name].write([("save", {"tags": f'["{"a" * length}\n", true,]'})])
    assert read(name, text) == ("", "", [("save", {"tags": ["a" * length + "\n", True]})])


@json_syntaxes
@pytest.mark.parametrize("written", ['{"to": "Oslo}', '{"to": "a, "seats": "b"}', '{"to": [1]], "seats": 2}'])
def test_a_call_beyond_repair_does_not_look_finished(name, written):
    text = with_arguments(name, written)
    [(_, arguments)] = read(name, text).calls
    assert isinstance(arguments, str)
    assert not generate(name, text).ends_in_calls


@pytest.mark.parametrize(
    "call_id",
    [
        "call00012",
        "7",
        "functions.7",
        "call_12",
        "",
        "call_9f2c1b7e4d",
        "toolu_01A09q90qw90lq917835lq9",
        "call_0:1",
        "call_abc123",
        "functions.call_1",
        "chatcmpl-tool-9a8b",
        "call_function_123_1",
        "call_x7Kp2q",
        "call_abcdefghijklmnopqrstuvwx",
        "call_00_AbCdEf1234567890abcdEFGH",
    ],
)
def test_an_id_without_a_name_means_the_only_tool_that_takes_the_arguments(call_id):
    assert read("kimi_k2", kimi(call_id)) == ("", "", TRAIN)
    assert read("kimi_k2", kimi(call_id, "{}")) == ("", "", [("list_stations", {})])


@pytest.mark.parametrize("call_id", ["call00012", "3"])
@pytest.mark.parametrize("arguments", ['{"to": "Oslo"}', '{"from": "Oslo"}', '{"to": 1}', '{"path": "a"}'])
def test_a_nameless_call_that_suits_several_tools_or_none_is_not_guessed(call_id, arguments):
    use = ToolUse.parse([*TOOLS, SAVE, tool("find_bus", ["to"], to=TEXT)])
    text = kimi(call_id, arguments)
    assert read("kimi_k2", text, use=use) == ("", text, [])


@pytest.mark.parametrize("name", TOOL_SYNTAXES)
@pytest.mark.parametrize("other", ["find_bus", "find_train2", "find_trainto", "call_home", "call_911", "s3_get"])
def test_a_call_that_names_another_tool_is_never_rerouted(name, other):
    assert read(name, CALLS[name].replace("find_train", other)) == ("", "", [(other, OSLO)])


@pytest.mark.parametrize("other", ["call_user", "call_ec2", "call_api_v2", "call_s3_bucket", "call_function_by_name"])
def test_a_name_that_begins_like_an_id_is_still_a_name(other):
    for call_id in (other, f"functions.{other}"):
        assert read("kimi_k2", kimi(call_id)) == ("", "", [(other, OSLO)])


def test_a_name_is_parted_from_its_key_only_in_one_way():
    use = ToolUse.parse([tool("get", _all=TEXT), tool("get_", all=TEXT)])
    for word in ("get_all", "get_some_all"):
        text = f"<tool_call>{word}</arg_key><arg_value>a</arg_value></tool_call>"
        assert read("glm47", text, use=use) == ("", text, [])
