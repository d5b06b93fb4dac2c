"""Whatever a grammar allows, the parser reads and the schema accepts. What models write, it allows."""

import itertools
import json
import re

import jsonschema
import pytest

from snugllm import BadInputError
from snugllm.text.dialects.form import TagForm
from snugllm.text.dialects.syntaxes import TOOL_SYNTAXES
from snugllm.text.tools import ToolUse
from tests.support.answers import encode, plainly
from tests.support.grammars import CLOSERS, accepts, allows, answer_to, form_of, start, wander
from tests.support.tokenisers import END, MARKERS, MINIMAX_MARKERS, frontend_of, save_tokeniser
from tests.support.tools import CALLS, OSLO, TOOLS, tool

BOOK = tool(
    "find",  # Another's name begins so.
    ["class", "legs"],
    **{"class": {"enum": ["first", "first class"]}},
    legs={"type": "array", "items": {"$ref": "#/$defs/leg"}, "maxItems": 2},
    note={"type": ["string", "null"]},
)
BOOK["function"]["parameters"]["$defs"] = {"leg": {"type": "integer", "minimum": 0, "maximum": 9}}
SCHEMAS = {each["function"]["name"]: each["function"]["parameters"] for each in (*TOOLS, BOOK)}


NUMBER = {"type": "integer"}
TEXT = {"type": "string"}
FILE = {"properties": {"path": TEXT, "text": TEXT}, "required": ["path", "text"]}
VOCABULARIES = {
    "tokens": MARKERS,
    "text": [],
    "Qwen": ["<think>", "</think>", "<tool_call>", "</tool_call>"],
    "MiniMax": MINIMAX_MARKERS,
}

# Each syntax with the vocabulary that its models have, and the bare ones with the other extreme too.
real_syntaxes = pytest.mark.parametrize(
    ("frontend", "name"),
    [
        *(("tokens", name) for name in TOOL_SYNTAXES if name != "granite"),
        *(("text", name) for name in ("granite", "glm47")),
        ("Qwen", "qwen3_coder"),
        ("MiniMax", "minimax_m2"),
    ],
    indirect=["frontend"],
)
bare_syntaxes = pytest.mark.parametrize(
    ("frontend", "name"),
    [
        ("tokens", "glm45"),
        ("text", "glm45"),
        ("tokens", "glm47"),
        ("text", "glm47"),
        ("Qwen", "qwen3_coder"),
        ("text", "qwen3_coder"),
        ("MiniMax", "minimax_m2"),
    ],
    indirect=["frontend"],
)


@pytest.fixture(scope="module")
def frontends(tmp_path_factory):
    return {
        name: frontend_of(save_tokeniser(tmp_path_factory.mktemp("tokeniser"), markers=markers))
        for name, markers in VOCABULARIES.items()
    }


@pytest.fixture(params=["tokens", "text"])
def frontend(request, frontends):
    return frontends[request.param]


def calls_in(frontend, form, text):
    """Other families' markers are spelt out, since a real vocabulary lacks them."""
    foreign = {frontend.tokenizer.added_tokens.get(marker): marker for marker in MARKERS if marker not in form.markers}
    spelt = {token: [frontend.encode(letter)[0] for letter in marker] for token, marker in foreign.items()}
    answer = answer_to(frontend, form, [each for token in encode(frontend, text) for each in spelt.get(token, [token])])
    return [(call.name, json.loads(call.arguments)) for call in answer.calls]


@pytest.mark.parametrize("name", TOOL_SYNTAXES)
def test_required_calls_fit_their_schemas(frontend, name):
    for seed, reasoning in enumerate([None, "open", "possible", "closed"] * 2):
        form = TagForm(reasoning, TOOL_SYNTAXES[name], ToolUse.parse([*TOOLS, BOOK], "required"))
        answer = wander(frontend, form, seed)
        assert (answer.content, bool(answer.calls)) == ("", True)
        for call in answer.calls:
            jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name])


@pytest.mark.parametrize("name", TOOL_SYNTAXES)
def test_each_tool_choice_allows_what_it_should(frontend, name):
    syntax = TOOL_SYNTAXES[name]
    strict = [{**each, "function": each["function"] | {"strict": True}} for each in TOOLS]
    texts = {
        "call": CALLS[name],
        "reasoned": "<think>\nHm.\n</think>\n\n" + CALLS[name],
        "two": syntax.write([("find_train", OSLO), ("list_stations", {})]),
        "other": syntax.write([("list_stations", {})]),
        "prose": "No need.",
        "both": "One moment.\n" + CALLS[name],
        "mistyped": syntax.write([("find_train", OSLO | {"seats": "two"})]),
        "json": '{"a": 1}',
    }

    def allowed(tools, choice, **output):
        form = TagForm("possible", syntax, ToolUse.parse(tools, choice))
        return {kind for kind, text in texts.items() if allows(frontend, form, text, **output)}

    assert allowed(TOOLS, {"type": "function", "function": {"name": "find_train"}}) == {"call", "reasoned"}
    assert allowed(TOOLS, "required") == {"call", "reasoned", "two", "other"}
    assert allowed(TOOLS, "auto", json_object=True) == {"call", "reasoned", "two", "other", "json"}
    assert allowed(strict, "auto") == texts.keys() - {"mistyped"}


@pytest.mark.parametrize("reasoning", [None, "open", "possible", "closed"])
def test_formats_hold_the_content_and_leave_the_reasoning_free(frontend, reasoning):
    form = TagForm(reasoning)
    choices = ["yes", "yes, </think> but", 'a "b"/c']
    for seed in range(3):
        jsonschema.validate(json.loads(wander(frontend, form, seed, json=SCHEMAS["find"]).content), SCHEMAS["find"])
        assert isinstance(json.loads(wander(frontend, form, seed, json_object=True).content), dict)
        assert re.fullmatch(r"\d{2}/[a-c]+", wander(frontend, form, seed, regex=r"^\d{2}/[a-c]+$").content)
        assert wander(frontend, form, seed, choice=choices).content in choices
    assert allows(frontend, form, "<think>Hm.</think>\nyes", choice=choices) == (reasoning in ("open", "possible"))
    assert allows(frontend, form, "yes", choice=choices) == (reasoning != "open")


def test_white_space_in_json_is_bounded(frontend):
    assert allows(frontend, TagForm(), json.dumps({"a": [{"b": 1}]}, indent=4), json_object=True)
    assert not allows(frontend, TagForm(), "{" + " " * 200 + "}", json_object=True)


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "a(?=b)"}, "look-around"),
        ({"json": "{"}, "Expecting"),
        ({"json": "[]"}, "must be an object"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"json": json.loads('{"items":' * 70 + "{}" + "}" * 70)}, "64 levels"),
        ({"choice": []}, "at least one"),
        ({"choice": ["a"], "regex": "a"}, "exactly one"),
    ],
)
def test_a_format_that_cannot_be_followed_is_refused_with_the_cause(frontend, output, cause):
    with pytest.raises(BadInputError, match=cause):
        start(frontend, TagForm(), **output)


@real_syntaxes
def test_arguments_come_in_any_order_and_required_ones_come(frontend, name):
    window = {"type": "object", "properties": {"x": NUMBER, "y": NUMBER, "z": TEXT}, "required": ["y"]}
    schema = {"properties": {"path": TEXT, "start": NUMBER, "window": window}, "required": ["path"]}
    arguments = {"path": "log.txt", "start": 900, "window": {"z": "top", "y": 2, "x": 1}}
    write = TOOL_SYNTAXES[name].write
    named = {"type": "function", "function": {"name": "act"}}
    for form in (form_of(name, schema), form_of(name, schema, named), form_of(name, schema, "auto", strict=True)):
        assert calls_in(frontend, form, write([("act", dict(reversed(arguments.items())))])) == [("act", arguments)]
        matcher = start(frontend, form)[1]
        for keys in (keys for count in range(4) for keys in itertools.permutations(arguments, count)):
            text = write([("act", {key: arguments[key] for key in keys})])
            assert accepts(frontend, matcher, text) == ("path" in keys)
        assert not accepts(frontend, matcher, write([("act", arguments | {"window": {"x": 1}})]))
        twice = write([("act", {"start": 1, "path": "a", "again": 2})]).replace("again", "start")
        assert not accepts(frontend, matcher, twice)


@pytest.mark.parametrize("name", ["hermes", "glm47"])
@pytest.mark.parametrize("required", [0, 3, 64, 100])
def test_no_argument_is_lost_among_more_than_a_parameter_has_bits(frontend, name, required):
    keys = [f"k{number}" for number in range(150)]
    form = form_of(name, {"properties": dict.fromkeys(keys, NUMBER), "required": keys[:required]})
    matcher = start(frontend, form)[1]
    order = [*reversed(keys[required:]), *reversed(keys[: min(required, 40)]), *keys[40:required]]
    write = TOOL_SYNTAXES[name].write
    assert accepts(frontend, matcher, write([("act", dict.fromkeys(order, 1))]))
    for missing in {0, required // 2, required - 1} if required else ():
        assert not accepts(frontend, matcher, write([("act", {key: 1 for key in order if key != keys[missing]})]))


def test_a_format_keeps_required_properties_in_order_and_loses_no_optional_one(frontend):
    schema = {"properties": dict.fromkeys(("note", "why", "tag", "verdict"), TEXT), "required": ["verdict", "why"]}
    matcher = start(frontend, TagForm(), json=schema | {"type": "object"})[1]
    for keys in itertools.permutations(schema["properties"]):
        is_in_order = keys.index("why") < keys.index("verdict")
        assert accepts(frontend, matcher, json.dumps(dict.fromkeys(keys, "a"))) == is_in_order
    # The model is not shown the format, so it is led to the required keys before it may make up any.
    assert accepts(frontend, matcher, '{"why": "a", "verdict": "b", "own": 1, "note": "c"}')
    assert not accepts(frontend, matcher, '{"own": 1, "why": "a", "verdict": "b"}')


@real_syntaxes
@pytest.mark.parametrize(
    "text",
    [
        "End it with </arg_value> or </parameter>, and go on.",
        "</arg_value>\n</parameter>",
        '<set>\n<parameter name="a">\n1\n</parameter>\n<parameter name="b">\n2\n</parameter>\n</set>\n',
        "<think>So</think> <tool_call>x</tool_call> <arg_key>k</arg_key> <arg_value>v</arg_value> <parameter=p>",
    ],
    ids=["in a sentence", "at the end", "XML", "every marker"],
)
def test_a_string_argument_may_hold_markers(frontend, name, text):
    form = form_of(name, FILE, reasoning="closed")
    if name == "minimax_m2":  # Its own keys are written so, and after a closer they begin the next argument.
        text = text.replace("<parameter name=", "<parameter key=")
    orders = [{"path": "a.xml", "text": text}, {"text": text, "path": "a.xml"}]
    # While an argument is missing, a closer on a line of its own that nothing has opened cannot go before `</`.
    for arguments in orders[:1] if text.endswith("\n</parameter>") and name == "qwen3_coder" else orders:
        assert calls_in(frontend, form, TOOL_SYNTAXES[name].write([("act", arguments)])) == [("act", arguments)]


@real_syntaxes
@pytest.mark.parametrize("choice", ["required", "auto"])
def test_a_forced_file_may_hold_whole_calls(frontend, name, choice):
    syntax = TOOL_SYNTAXES[name]
    form = form_of(name, FILE, choice, strict=True, reasoning="closed")
    examples = syntax.write([("sh", {"cmd": "ls", "in": "/"}), ("act", {"path": "b", "text": "rm x"})])
    files = [f"Example:\n{examples}\nEnd.", examples]
    if "</function>" not in frontend.tokenizer.added_tokens:  # as in Qwen3-Coder's and MiniMax's own vocabularies
        files.append('<function name="f">\n  <parameter name="x">1</parameter>\n</function>\n<other/>')
        files.append("<function>\n<parameter>\na\n</parameter>\n</function>")
    for file in files:
        calls = [("act", {"text": file, "path": "a"}), ("act", {"path": "a", "text": file})]
        written = syntax.write(calls)
        if syntax.quote:  # Under a grammar, its token always ends a string.
            written = written.replace(file, file.replace(syntax.quote, plainly(syntax.quote)))
        assert calls_in(frontend, form, written) == calls


@bare_syntaxes
def test_the_grammar_and_the_parser_end_a_string_at_the_same_place(frontend, name):
    syntax = TOOL_SYNTAXES[name]
    head, middle, tail = syntax.argument
    start_of_call = f"{syntax.call.head}act{syntax.call.middle}"
    phrases = [*syntax.markers, start_of_call, start_of_call + head, tail, tail + syntax.call.tail, " ", "\n", END]
    phrases += [f"{before}{head}{key}{middle}" for key in ("path", "text") for before in ("", tail)]
    form = form_of(name, FILE | {"additionalProperties": False})
    for seed in range(12):
        answer = wander(frontend, form, seed, phrases)
        assert (answer.content, bool(answer.calls)) == ("", True)
        for call in answer.calls:
            assert (call.name, sorted(json.loads(call.arguments))) == ("act", ["path", "text"])


@bare_syntaxes
def test_a_closer_that_the_request_favours_ends_the_string(frontend, name):
    syntax = TOOL_SYNTAXES[name]
    closer = frontend.encode(syntax.argument.tail.strip())
    written = syntax.write([("act", {"path": "a", "text": "b"})])
    for bias, may_repeat in ((5, False), (-5, True)):
        matcher = start(frontend, form_of(name, FILE), logit_bias=dict.fromkeys(closer, bias))[1]
        assert accepts(frontend, matcher, written)
        assert matcher.consume_tokens(frontend.encode(written.partition(syntax.argument.tail)[0]) + closer)
        assert (matcher.validate_tokens(closer) == len(closer)) == may_repeat


@pytest.mark.parametrize("frontend", ["tokens"], indirect=True)
@pytest.mark.parametrize("name", ["glm47", "hermes"])
@pytest.mark.parametrize("marker", ["</think>", "<tool_call>", "</tool_call>"])
def test_no_string_holds_a_marker_that_the_request_favours(frontend, name, marker):
    form = form_of(name, FILE, reasoning="closed")
    matcher = start(frontend, form, logit_bias=dict.fromkeys(frontend.encode(marker), 100))[1]
    for text, is_allowed in (("a b", True), (f"a {marker} b", False)):
        assert accepts(frontend, matcher, form.syntax.write([("act", {"path": "a", "text": text})])) == is_allowed


@pytest.mark.parametrize(
    ("frontend", "name"), [("Qwen", "qwen3_coder"), ("MiniMax", "minimax_m2")], indirect=["frontend"]
)
def test_a_model_that_would_end_a_call_too_soon_or_too_late_is_not_led_into_the_string(frontend, name):
    form = form_of(name, FILE)
    syntax = form.syntax
    closer = syntax.closers[0]
    first = syntax.write([("act", {"path": "a"})]).partition(closer)[0]
    both = syntax.write([("act", {"path": "a", "text": "b"})]).partition(closer)[0]
    for text, wrong, right in ((first, closer[:3], syntax.argument.head), (both, "<p", closer)):
        matcher = start(frontend, form)[1]
        assert matcher.consume_tokens(frontend.encode(text))
        assert matcher.validate_tokens(frontend.encode(right)) == len(frontend.encode(right))
        assert matcher.validate_tokens(frontend.encode(wrong)) < len(frontend.encode(wrong))


@real_syntaxes
@pytest.mark.parametrize("reasoning", [None, "open"])
def test_strict_tools_leave_a_mention_or_an_example_as_text(frontend, name, reasoning):
    syntax = TOOL_SYNTAXES[name]
    form = form_of(name, {"properties": {"count": NUMBER}}, "auto", strict=True, reasoning=reasoning)
    opener = syntax.openers[0]
    wrong = syntax.write([("act", {"count": "many"})])
    texts = [f"The marker {opener} opens a call, and so does {opener}.", f"Write `{opener}` first."]
    texts += [] if "```" in wrong else [f"It is `{opener}`, as in:\n```xml\n{wrong}\n```\nThat is all."]
    for text in texts:
        said = f"{text}\n</think>\n{text}" if reasoning else text
        answer = answer_to(frontend, form, frontend.encode(said))
        assert (answer.reasoning, answer.content, answer.calls) == (text if reasoning else "", text, [])
        assert calls_in(frontend, form, f"{said}\n{syntax.write([('act', {'count': 2})])}") == [("act", {"count": 2})]
        assert not allows(frontend, form, f"{said}\n{wrong}")
    assert not allows(frontend, form, f"{'</think>' if reasoning else ''}```\n{wrong}")
    assert not allows(frontend, form, f"`{wrong}</think>So.")


@real_syntaxes
def test_strict_tools_leave_an_example_in_any_fence_as_text(frontend, name):
    form = form_of(name, {"properties": {"count": NUMBER}}, "auto", strict=True, reasoning="possible")
    right, wrong = (form.syntax.write([("act", {"count": count})]) for count in (2, "many"))
    plain = ["~~~\n{}\n~~~", "So:\n~~~xml\n{}\n~~~\nDone.", "````md\n```\n{}\n```\n````"]
    less_plain = ["1. So:\n    ~~~~\n    {}\n    ~~~~\n2. Done.", "`````\n{}\n````` Done."]
    for text in [*(quote.format(wrong) for quote in plain), *(quote.format(right) for quote in less_plain)]:
        answer = answer_to(frontend, form, frontend.encode(f"{text}\n{right}"))
        assert (answer.content, len(answer.calls)) == (text, 1)
    thought = plain[1].format(wrong)
    answer = answer_to(frontend, form, frontend.encode(f"<think>{thought}</think>Yes."))
    assert (answer.reasoning, answer.content, answer.calls) == (thought, "Yes.", [])
    matcher = start(frontend, form)[1]
    for text in (f"~~~\n{wrong}", f"So ~~~\n{wrong}\n~~~", f"````\n{wrong}\n```", f"{right}\n```"):
        assert not accepts(frontend, matcher, text)


@real_syntaxes
def test_no_mixture_of_prose_and_quotes_lets_a_strict_call_escape_its_schema(frontend, name):
    syntax = TOOL_SYNTAXES[name]
    schema = {"type": "object", "properties": {"count": NUMBER}, "required": ["count"]}
    wrong = syntax.write([("act", {"count": "many"})])
    phrases = [wrong, wrong, wrong.removeprefix(syntax.openers[0]), *syntax.openers, "</think>", "<think>", "act"]
    phrases += ["\n```\n", "\n```\n", "```", "`", "`", "~~~", "\n~~~\n", "\n````\n", "\n", " ", " so ", "."]
    for seed in range(6):
        form = form_of(name, schema, "auto", strict=True, reasoning=[None, "open", "possible"][seed % 3])
        for call in wander(frontend, form, seed, [*phrases, *CLOSERS[2:5]]).calls:
            assert call.name == "act"
            jsonschema.validate(json.loads(call.arguments), schema)
