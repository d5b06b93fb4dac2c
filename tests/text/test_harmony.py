"""Harmony's messages are read and forced. The texts are written out, as gpt-oss writes them."""

import json
from dataclasses import replace
from random import Random

import jsonschema
import pytest

from snugllm import BadInputError, StructuredOutputsParams
from snugllm.text.dialects.form import ChannelForm
from snugllm.text.tools import ToolUse
from tests.support.answers import USE, at_random, calls_made_by, encode, generate, plainly, read, result_of, whole
from tests.support.grammars import allows, answer_to, start, wander
from tests.support.templates import HARMONY_TOKENS
from tests.support.tokenisers import frontend_of, save_tokeniser
from tests.support.tools import OSLO, TOOLS

MARKERS = ["<|start|>", "<|end|>", "<|channel|>", "<|constrain|>", "<|message|>"]
FORM = ChannelForm(USE, reads_calls=True)
NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
PREAMBLE = f"<|channel|>commentary<|message|>Wait.{NEXT}"
FINAL = "<|channel|>final<|message|>"
JSON = '{"to":"Oslo","seats":2}'
HEADERS = [
    "<|channel|>commentary to=functions.find_train <|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.find_train<|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.find_train json<|message|>",
    "<|channel|>analysis to=functions.find_train<|message|>",
    " to=functions.find_train<|channel|>commentary json<|message|>",
    " to=functions.find_train<|channel|>commentary <|constrain|>json<|message|>",
]
CALL = HEADERS[0] + JSON
TRAIN = [("find_train", OSLO)]


def hear(text, form=FORM, **options):
    """Read an answer with and without tokens for the markers."""
    result = read(form, text, markers=MARKERS, **options)
    assert read(form, text, markers=[], **options) == result
    return result


@pytest.mark.parametrize(
    "header",
    [
        *HEADERS,
        "<|channel|>commentary to=find_train code<|message|>",
        "<|channel|>commentary to=functions.find_trainjson<|message|>",
        "<|channel|>commentary to=functions.find_train<|channel|>commentary<|message|> ",
        "<|channel|>commentary to=functions.find_train ",
    ],
)
def test_a_call_has_its_recipient_before_the_channel_or_after(header):
    assert hear(header + JSON) == ("", "", TRAIN)
    assert hear(THOUGHT + PREAMBLE + header + JSON) == ("Hm.", "Wait.", TRAIN)
    assert generate(FORM, header + JSON, markers=MARKERS).ends_in_calls


@pytest.mark.parametrize(
    ("text", "result"),
    [
        (f"{THOUGHT}{FINAL} Yes.\n", ("Hm.", " Yes.\n", [])),
        (f"{THOUGHT}{THOUGHT}{PREAMBLE}{FINAL}Yes.<|end|>", ("Hm.\n\nHm.", "Wait.\n\nYes.", [])),
        (
            f"{CALL}{NEXT} to=functions.list_stations<|channel|>commentary<|message|>",
            ("", "", [*TRAIN, ("list_stations", {})]),
        ),
        (HEADERS[0] + "{'to': 'Oslo', seats: 2,", ("", "", [("find_train", '{"to": "Oslo", "seats": 2')])),
        (HEADERS[0] + "{'to': 'Oslo', seats: 2", ("", "", TRAIN)),
        (HEADERS[0] + "Oslo, please", ("", "", [("find_train", "{")])),
        (f"<|channel|>analysis to=browser.search<|message|>{JSON}", ("", "", [("browser.search", OSLO)])),
        ("<|channel|>analysis to=python code<|message|>print(1)", ("print(1)", "print(1)", [])),
        (
            f"<|channel|>commentary to=assistant{THOUGHT}<|channel|>final <|constrain|>JSON<|message|>1",
            ("Hm.", "1", []),
        ),
        (f"<|channel|>analysis<|message|>Hm.{FINAL}Yes.", ("Hm.", "Yes.", [])),
        (f"{THOUGHT}<|channel|>final Yes, it is.", ("Hm.", "Yes, it is.", [])),
        (THOUGHT, ("Hm.", "Hm.", [])),
        (THOUGHT + FINAL, ("Hm.", "", [])),
        ("No header, to=be sure.", ("", "No header, to=be sure.", [])),
    ],
)
def test_messages_go_by_their_channels_and_slips_are_read_as_meant(text, result):
    assert hear(text) == result


def test_markers_may_be_mentioned_and_stand_in_arguments():
    for marker in MARKERS:
        text = f"Use {marker} here, or `{marker}`."
        assert hear(f"<|channel|>analysis<|message|>{text}{NEXT}{FINAL}{text}") == (text, text, [])
    example = THOUGHT + CALL
    assert read(FORM, FINAL + plainly(example), markers=MARKERS) == ("", example, [])
    assert hear(HEADERS[0] + json.dumps({"to": example})) == ("", "", [("find_train", {"to": example})])


def test_an_answer_that_is_cut_off_anywhere_shows_no_header_and_no_whole_call():
    text = THOUGHT + PREAMBLE + CALL
    for end in range(len(text)):
        if text.count("<", 0, end) == text.count(">", 0, end):
            generation = generate(FORM, text[:end], markers=MARKERS, ending="length")
            reasoning, content, calls = result_of(generation)
            assert ("Hm.".startswith(reasoning), "Wait.".startswith(content)) == (True, True), text[:end]
            assert all(JSON.startswith(arguments) for _, arguments in calls)
            assert "".join(generation.texts) == text[:end]


def test_the_request_decides_what_is_read():
    text = THOUGHT + PREAMBLE + CALL
    assert hear(text, ChannelForm()) == ("Hm.", f"Wait.\n\n{JSON}", [])
    assert hear(text, replace(FORM, reads_reasoning=False)) == ("", "Hm.\n\nWait.", TRAIN)
    assert hear(text, replace(FORM, tools=ToolUse.parse(TOOLS, "none"))) == ("Hm.", "Wait.", [])
    assert hear(text + NEXT + CALL, replace(FORM, tools=ToolUse.parse(TOOLS, parallel=False))).calls == TRAIN
    assert hear(" to=be", replace(FORM, in_final=True)) == ("", " to=be", [])
    assert hear(f"{THOUGHT}{FINAL}A final. Hm", stop=[".", "analysis"]) == ("Hm.", "A final", [])
    assert hear(f"{THOUGHT}{FINAL}A final.", stop="final") == ("Hm.", "A ", [])
    output = StructuredOutputsParams(choice=[CALL])
    assert hear(THOUGHT + FINAL + CALL, structured_outputs=output) == ("Hm.", CALL, [])


def test_each_part_streams_as_it_comes():
    for text, result in [
        (THOUGHT.partition(".")[0], ("Hm", "", [])),
        (f"{THOUGHT}{FINAL}Ye", ("Hm.", "Ye", [])),
        (CALL.partition("lo")[0], ("", "", [("find_train", '{"to":"Os')])),
    ]:
        assert result_of(generate(FORM, text, markers=MARKERS, ending=None)) == result


@pytest.mark.parametrize("markers", [MARKERS, []], ids=["markers are tokens", "markers are text"])
def test_every_split_gives_the_same_result(markers):
    random = Random(0)
    parts = [*MARKERS, THOUGHT, PREAMBLE, FINAL, NEXT, CALL, *HEADERS, " to=", "final", *'ab \n{}",']
    for _ in range(300):
        text = "".join(part[: random.choice([99, 99, random.randrange(40)])] for part in random.choices(parts, k=7))
        options = {"ending": random.choice(["stop", "length"]), "stop": random.choice([None, None, "ab", ["> ", "s"]])}
        results = []
        for cut in (whole, list, at_random(random)):
            generation = generate(FORM, text, cut=cut, markers=markers, **options)
            results.append((result_of(generation), "".join(generation.texts), generation.stop_string))
        assert results == results[:1] * 3, (text, options)
        assert options["stop"] or results[0][1] == text


@pytest.mark.parametrize("repeated", ["<|channel|>a", "<|end|> ", HEADERS[0], HEADERS[0] + '{"a":"', THOUGHT])
def test_a_model_that_repeats_itself_costs_linear_time(repeated):
    short = calls_made_by(lambda: generate(FORM, repeated * 40, cut=whole, markers=MARKERS))
    long = calls_made_by(lambda: generate(FORM, repeated * 160, cut=whole, markers=MARKERS))
    assert long < 5 * short


@pytest.fixture(scope="module")
def frontend(tmp_path_factory):
    return frontend_of(save_tokeniser(tmp_path_factory.mktemp("harmony"), markers=HARMONY_TOKENS))


def form_of(choice, *, strict=False):
    tools = [{"function": each["function"] | {"strict": strict}} for each in TOOLS]
    return ChannelForm(ToolUse.parse(tools, choice), reads_calls=True)


def test_each_tool_choice_allows_its_own_answers(frontend):
    texts = {
        "call": CALL,
        "reasoned": THOUGHT + HEADERS[-2] + json.dumps(OSLO, indent=2),
        "announced": THOUGHT + PREAMBLE + CALL,
        "other": "<|channel|>commentary to=functions.list_stations<|message|>{}",
        "mistyped": CALL.replace("2", '"two"'),
        "unknown": CALL.replace("find_train", "find_bus"),
        "prose": f"{THOUGHT}{FINAL}No need.",
        "json": THOUGHT + FINAL + '{"a": 1}',
        "no header": '{"a": 1}',
    }

    def allowed(form, **output):
        return {kind for kind, text in texts.items() if allows(frontend, form, text, **output)}

    assert allowed(form_of({"function": {"name": "find_train"}})) == {"call", "reasoned"}
    assert allowed(form_of("required")) == {"call", "reasoned", "other"}
    assert allowed(form_of("auto"), json_object=True) == {"call", "reasoned", "other", "json"}
    assert allowed(form_of("auto", strict=True)) == texts.keys() - {"mistyped", "unknown", "no header"}
    assert allowed(ChannelForm(), json_object=True) == {"json"}
    assert allowed(ChannelForm(in_final=True), json_object=True) == {"no header"}
    with pytest.raises(BadInputError, match="continues"):
        start(frontend, replace(form_of("required"), in_final=True))


def test_a_forced_call_takes_any_header_and_a_string_any_marker(frontend):
    for header in HEADERS:
        for value in (THOUGHT + CALL, plainly(THOUGHT + "<|call|>")):
            text = THOUGHT + header + json.dumps({"to": value}, ensure_ascii=False)
            answer = answer_to(frontend, form_of("required"), encode(frontend, text))
            assert json.loads(answer.calls[0].arguments) == {"to": value.replace(plainly("<"), "<")}


@pytest.mark.parametrize("seed", range(6))
def test_whatever_a_grammar_allows_is_read_as_it_was_meant(frontend, seed):
    phrases = [NEXT, '"', "}", "<|return|>"]
    answer = wander(frontend, form_of("required"), seed, phrases)
    (call,) = answer.calls
    jsonschema.validate(json.loads(call.arguments), USE.by_name[call.name].parameters)
    schema = TOOLS[0]["function"]["parameters"]
    jsonschema.validate(json.loads(wander(frontend, ChannelForm(), seed, phrases, json=schema).content), schema)
