"""Answers in Kimi-K3's XTML and DeepSeek's DSML are parsed at any split, and held to grammars."""

import json
import random

import jsonschema
import pytest

from snugllm import LLM, BadInputError, SamplingParams, StructuredOutputsParams
from snugllm.text.dialects.form import TagForm, XtmlForm
from snugllm.text.dialects.syntaxes import DSML, DSML_V4
from snugllm.text.dialects.xtml import XTML
from snugllm.text.tools import ToolUse
from tests.engine.test_thinking import write
from tests.support.answers import USE, at_random, calls_made_by, encode, generate, read, result_of
from tests.support.checkpoints import changed, save_random
from tests.support.elements import (
    DSML_CALL,
    K3_MARKERS,
    K3_VOCAB,
    V4_CALL,
    V32_END,
    XTML_CALL,
    dsml,
    save_k3,
    save_v4,
    save_v32,
    xtml,
)
from tests.support.grammars import allows, answer_to, wander
from tests.support.tokenisers import frontend_of
from tests.support.tools import OSLO, TOOLS, tool
from tests.text.test_built_in_formats import load_k3, random_text, random_value

_PLAIN = "\ue000"  # No token spans it.
TRAIN = ("find_train", OSLO)


class K3:
    markers = K3_MARKERS
    syntax = XTML
    call = XTML_CALL
    after_thoughts = xtml("[/think][response]")
    before_calls = xtml("[/response]")
    after_calls = xtml("[/message]")
    after_content = xtml("[/response][/message]")
    end = "<|end_of_msg|>"

    @staticmethod
    def form(use=USE, *, thinking=True):
        return XtmlForm("think" if thinking else "response", use, reads_calls=True)


class V32:
    markers = ("<think>", "</think>", "｜DSML｜")
    syntax = DSML
    call = DSML_CALL
    after_thoughts = "</think>"
    before_calls = "\n\n"
    after_calls = ""
    after_content = ""
    end = V32_END

    @classmethod
    def form(cls, use=USE, *, thinking=True):
        return TagForm("open" if thinking else "closed", cls.syntax, use)


class V4(V32):
    syntax = DSML_V4
    call = V4_CALL


each_family = pytest.mark.parametrize("family", [K3, V32, V4])


@pytest.fixture(scope="module")
def frontends(tmp_path_factory):
    return {
        K3: load_k3(save_k3(tmp_path_factory.mktemp("k3"))),
        V32: frontend_of(save_v32(tmp_path_factory.mktemp("v"))),
        V4: frontend_of(save_v4(tmp_path_factory.mktemp("v4"))),
    }


def plainly(text):
    return text.replace("<|", f"<{_PLAIN}|").replace("｜DSML", f"｜{_PLAIN}DSML")


def turn(family, calls, content="Wait."):
    return f"Hm.{family.after_thoughts}{content}{family.before_calls}{calls}{family.after_calls}"


def parse(family, text, *, use=USE, thinking=True, **options):
    """Read an answer with and without tokens for its markers."""
    form = family.form(use, thinking=thinking)
    result = read(form, text, markers=family.markers, **options)
    assert read(form, text, markers=[], **options) == result
    return result


@each_family
def test_reasoning_content_and_calls_come_apart(family):
    assert family.syntax.write([TRAIN]) == family.call
    assert parse(family, turn(family, family.call)) == ("Hm.", "Wait.", [TRAIN])
    assert parse(family, f"Yes.{family.after_content}", thinking=False) == ("", "Yes.", [])
    assert parse(family, f"Hm.{family.call}") == ("Hm.", "", [TRAIN])
    assert parse(family, f"Yes.{family.after_content}") == ("Yes.", "Yes.", [])


@each_family
def test_random_calls_come_back_at_any_split(family):
    rng = random.Random(0)
    for _ in range(40):
        keys = ["to", "a&amp;b", "<x y>", "漢", *['"'] * (family is K3)]
        calls = [
            (
                rng.choice(["list_stations", "a&b"]),
                {key: random_value(rng) for key in rng.sample(keys, k=rng.randint(0, 3))},
            )
            for _ in range(rng.randint(1, 3))
        ]
        calls.append(("save", {"path": random_text(rng), "text": f"See {family.call} or {family.call}\n"}))
        text = turn(family, family.syntax.write(calls))
        generation = generate(family.form(), text, cut=at_random(rng), markers=family.markers)
        assert result_of(generation) == ("Hm.", "Wait.", calls)
        assert generation.ends_in_calls
        assert "".join(generation.texts) == text


@each_family
def test_markers_in_plain_tokens_are_text(family):
    text = turn(family, "", content=plainly(family.call) + "!").removesuffix("\n\n")
    assert read(family.form(), text, markers=family.markers) == ("Hm.", family.call + "!", [])


@each_family
def test_an_answer_that_is_cut_off_never_has_a_wrong_call_or_ends_as_one(family):
    text = turn(family, family.call)
    for end in range(len(text)):
        generation = generate(family.form(), text[:end], markers=[], ending="length")
        reasoning, content, calls = result_of(generation)
        assert not generation.ends_in_calls
        assert "".join(generation.texts) == text[:end]
        assert all(each == OSLO or json.dumps(OSLO).startswith(each) for _, each in calls)
        if family is K3 and text[:end].endswith(">"):
            assert (reasoning, content) in [("Hm.", ""), ("Hm.", "Wait.")]


@each_family
def test_strings_and_arrays_stream(family):
    text = turn(family, family.syntax.write([("save", {"text": "a long file", "tags": ["first", "second"]})]))
    for last, sent in [("long", '{"text": "a long'), ("sec", '{"text": "a long file", "tags": ["first", "sec')]:
        begun = text[: text.index(last) + len(last)]
        generation = generate(family.form(), begun, markers=family.markers, ending=None)
        assert result_of(generation).calls == [("save", sent)]


@each_family
def test_a_call_too_many_ends_the_answer(family):
    text = turn(family, family.syntax.write([TRAIN, TRAIN]))
    assert parse(family, text, use=ToolUse.parse(TOOLS, parallel=False)).calls == [TRAIN]
    assert parse(family, text, use=ToolUse.parse(TOOLS, "none")) == ("Hm.", "Wait.", [])


@each_family
def test_stop_strings_spare_the_reasoning(family):
    assert parse(family, turn(family, family.call, "So. No"), stop=[".", "think"]) == ("Hm.", "So", [])


@pytest.mark.parametrize(
    "text",
    [
        '[invoke name="find_train"]{"to": "Oslo", "seats": 2}[/invoke]',
        "[function_calls][invoke name=find_train][parameter name='to']Oslo[/parameter][parameter name=seats]2",
        '[function_calls]\n[invoke name="find_train"]\n[parameter name="to" string="true"]Oslo\n'
        '[parameter name="seats" string="true"]2\n[/invoke]\n[/function_calls][/function_calls]',
        '[function_calls][invoke name="find_train"][parameter string="false" name="to"]"Oslo"[/parameter]'
        '[parameter name="seats" string="false"] 2 [/parameter][/function_calls]',
    ],
)
def test_slips_are_read_as_they_were_meant(text):
    assert parse(V32, dsml(text), thinking=False) == ("", "", [TRAIN])


@pytest.mark.parametrize("section", ["toolcalls", "tool"])
@pytest.mark.parametrize("count", [1, 2])
def test_v4_may_misspell_the_section_in_its_opener_or_in_both_tags(section, count):
    assert parse(V4, turn(V4, V4_CALL.replace("tool_calls", section, count))) == ("Hm.", "Wait.", [TRAIN])


def test_arguments_may_be_one_object_or_none():
    as_object = xtml('[tools][call tool="find_train"][json type="object"]{"to": "Oslo", "seats": 2}[/json][/call]')
    assert parse(K3, turn(K3, as_object)).calls == [TRAIN]
    assert parse(V32, turn(V32, dsml('[function_calls][invoke name="list_stations"/]'))).calls == [
        ("list_stations", {})
    ]


def test_what_only_shows_the_syntax_stays_text():
    unknown = DSML.write([("other", {})])
    for text in (f"```\n{DSML_CALL}\n```", f"Write {unknown} to call.", dsml("It begins with [function_calls].")):
        assert parse(V32, text, thinking=False) == ("", text, [])
    text = xtml(" It ends in [/response], and [tools] may follow.\n")
    assert parse(K3, text + K3.after_content, thinking=False) == ("", text, [])


def test_k3s_calls_and_reasoning_are_content_if_they_are_not_read():
    form = XtmlForm("think", reads_reasoning=False)
    assert read(form, turn(K3, XTML_CALL), markers=K3_MARKERS) == ("", f"Hm.Wait.{XTML_CALL}", [])
    assert read(XtmlForm(None), xtml("[think]") + turn(K3, ""), markers=K3_MARKERS) == ("Hm.", "Wait.", [])


@each_family
def test_any_repeated_part_of_a_call_costs_linear_time(family):
    def cost(text):
        return calls_made_by(lambda: generate(family.form(thinking=False), text, markers=family.markers, cut=str.split))

    rng = random.Random(0)
    for _ in range(12):
        start, end = sorted(rng.sample(range(len(family.call)), k=2))
        lead = rng.choice(["", "`", family.call[:start]])
        unit = family.call[start:end].replace(" ", "\0")
        assert cost(lead + unit * 40) < 2.5 * cost(lead + unit * 20)


@each_family
def test_a_grammar_takes_what_the_model_writes_and_no_more(frontends, family):
    frontend = frontends[family]

    def takes(text, choice="required", thinking=True, **output):
        return allows(frontend, family.form(ToolUse.parse(TOOLS, choice), thinking=thinking), text, **output)

    forced = turn(family, family.call, content="")
    assert takes(forced)
    assert takes(forced.removeprefix("Hm." + family.after_thoughts), thinking=False)
    assert not takes(turn(family, family.call))
    for wrong in ({"seats": 2}, {"to": 2}, OSLO | {"seats": "2"}, OSLO | {"other": 1}):
        assert not takes(turn(family, family.syntax.write([("find_train", wrong)]), content=""))
    several = turn(family, family.syntax.write([TRAIN, ("list_stations", {})]), content="")
    assert takes(several)
    assert not takes(several, {"function": {"name": "find_train"}})
    formatted = f"Hm.{family.after_thoughts}{{}}{family.after_content}"
    assert (takes(formatted, "auto", json_object=True), takes(forced, "auto", json_object=True)) == (True, True)
    assert not takes(formatted.replace("{}", "No"), "auto", json_object=True)


@each_family
def test_a_strict_tool_leaves_the_content_free_and_a_string_may_spell_a_call(frontends, family):
    frontend = frontends[family]
    form = family.form(ToolUse.parse([{"function": TOOLS[0]["function"] | {"strict": True}}]))
    calls = family.syntax.write([("find_train", {"to": plainly(family.call) + "</"})])
    answer = answer_to(frontend, form, encode(frontend, turn(family, calls, content="a < b")))
    assert (answer.content, json.loads(answer.calls[0].arguments)) == ("a < b", {"to": family.call + "</"})
    assert allows(frontend, form, f"Hm.{family.after_thoughts}No call.{family.after_content}")


@each_family
def test_whatever_a_grammar_allows_is_parsed_and_fits_the_schema(frontends, family):
    properties = {
        "a&b": {"type": ["string", "integer", "null"]},
        "unit": {"enum": ["km", "", 3]},
        "list": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    }
    act = tool("act", list(properties), **properties)
    syntax = family.syntax
    closers = [family.after_thoughts, syntax.closing(syntax.argument), syntax.gap + syntax.closing(syntax.section)]
    form = family.form(ToolUse.parse([act], "required", parallel=False))
    for seed in range(8):
        (made,) = wander(frontends[family], form, seed, [*closers, family.end]).calls
        jsonschema.validate(json.loads(made.arguments), act["function"]["parameters"])


def test_k3_with_random_weights_is_made_to_call_and_to_end_its_turn(tmp_path):
    config = changed("kimi_k31", vocab_size=K3_VOCAB)
    tools = [tool("act", ["to"], to={"enum": ["Oslo", "Bodø"]})]
    with LLM(str(save_k3(save_random(config, tmp_path))), device="cpu", max_model_len=2048, max_num_seqs=1) as llm:
        params = SamplingParams(seed=0, max_tokens=300, thinking_token_budget=3)
        choice = {"function": {"name": "act"}}
        (result,) = llm.chat([{"role": "user", "content": "Hi"}], params, tools=tools, tool_choice=choice)
        in_json = SamplingParams(max_tokens=1, structured_outputs=StructuredOutputsParams(json_object=True))
        (formatted,) = llm.chat([{"role": "user", "content": "Hi"}], in_json)
        assert "response-format" in llm._frontend.decode(formatted.prompt_token_ids)
    (output,) = result.outputs
    (made,) = output.message["tool_calls"]
    assert json.loads(made["function"]["arguments"]) in ({"to": "Oslo"}, {"to": "Bodø"})
    assert output.finish_reason == "stop"


def test_a_key_that_dsml_cannot_write_is_refused(frontends):
    form = V32.form(ToolUse.parse([tool("act", **{'a"b': {}})], "required"))
    with pytest.raises(BadInputError, match="Rename the argument"):
        allows(frontends[V32], form, "")


@each_family
def test_a_budget_closes_the_reasoning_but_never_cuts_into_a_tag(frontends, family):
    frontend = frontends[family]
    tokens, _ = write(frontend, family.form(), 3, "xxxxxx", then="Z")
    assert frontend.decode(tokens) == f"xxx{family.after_thoughts}Z"
    for wanted in (f"xx{family.after_thoughts}xxxx", f"x{family.call}"):
        assert frontend.decode(write(frontend, family.form(), 3, wanted)[0]) == wanted
