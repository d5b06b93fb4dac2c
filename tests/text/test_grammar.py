"""Whatever a grammar allows, the parser reads and the schema accepts. What models write, it allows."""

import json
import random
import re

import jsonschema
import numpy as np
import pytest

from snugllm import BadInputError, SamplingParams, StructuredOutputsParams
from snugllm.spec.messages import Update
from snugllm.spec.syntaxes import TOOL_SYNTAXES
from snugllm.text.chat import ChatPrompt
from snugllm.text.grammar import compile_grammar
from snugllm.text.parser import AnswerForm
from snugllm.text.pieces import Answer
from snugllm.text.tools import ToolUse
from tests.support.tokenisers import MARKERS, frontend_of, save_tokeniser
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


@pytest.fixture(scope="module", params=[MARKERS, []], ids=["markers are tokens", "markers are text"])
def frontend(request, tmp_path_factory):
    return frontend_of(save_tokeniser(tmp_path_factory.mktemp("tokeniser"), markers=request.param))


def start(frontend, form, **output):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(**output) if output else None)
    (generation,) = frontend.start(ChatPrompt([1], form), params)
    return generation, compile_grammar(frontend.grammar_tokenizer, generation.job.grammar)


def allows(frontend, form, text, **output):
    matcher = start(frontend, form, **output)[1]
    return matcher.consume_tokens(frontend.encode(text)) and matcher.is_accepting()


def wander(frontend, form, seed, **output):
    """A random answer, from a writer who likes to close what is open."""
    generation, matcher = start(frontend, form, **output)
    rng = random.Random(seed)
    closers = ["</think>", "</arg_value>", "\n</parameter>", '"', "}", "]", "<|end|>"]
    while not generation.finish_reason:
        allowed = np.flatnonzero(np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little"))
        tokens = frontend.encode(rng.choice(closers))
        if matcher.validate_tokens(tokens) < len(tokens):
            tokens = [int(rng.choice(allowed))]
        for token in tokens:
            assert matcher.consume_token(token), matcher.get_error()
            generation.advance(Update(0, token, "stop" if token in generation.job.stop_token_ids else None, 0))
    return Answer.of(generation.pieces)


@pytest.mark.parametrize("name", TOOL_SYNTAXES)
def test_required_calls_fit_their_schemas(frontend, name):
    for seed, reasoning in enumerate([None, "open", "possible", "closed"] * 2):
        form = AnswerForm(reasoning, TOOL_SYNTAXES[name], ToolUse.parse([*TOOLS, BOOK], "required"))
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
        form = AnswerForm("possible", syntax, ToolUse.parse(tools, choice))
        return {kind for kind, text in texts.items() if allows(frontend, form, text, **output)}

    assert allowed(TOOLS, {"type": "function", "function": {"name": "find_train"}}) == {"call", "reasoned"}
    assert allowed(TOOLS, "required") == {"call", "reasoned", "two", "other"}
    assert allowed(TOOLS, "auto", json_object=True) == {"call", "reasoned", "two", "other", "json"}
    assert allowed(strict, "auto") == texts.keys() - {"mistyped"}


@pytest.mark.parametrize("reasoning", [None, "open", "possible", "closed"])
def test_formats_hold_the_content_and_leave_the_reasoning_free(frontend, reasoning):
    form, choices = AnswerForm(reasoning), ["yes", "yes, </think> but", 'a "b"/c']
    for seed in range(3):
        jsonschema.validate(json.loads(wander(frontend, form, seed, json=SCHEMAS["find"]).content), SCHEMAS["find"])
        assert isinstance(json.loads(wander(frontend, form, seed, json_object=True).content), dict)
        assert re.fullmatch(r"\d{2}/[a-c]+", wander(frontend, form, seed, regex=r"^\d{2}/[a-c]+$").content)
        assert wander(frontend, form, seed, choice=choices).content in choices
    assert allows(frontend, form, "<think>Hm.</think>\nyes", choice=choices) == (reasoning in ("open", "possible"))
    assert allows(frontend, form, "yes", choice=choices) == (reasoning != "open")


def test_white_space_in_json_is_bounded(frontend):
    assert allows(frontend, AnswerForm(), json.dumps({"a": [{"b": 1}]}, indent=4), json_object=True)
    assert not allows(frontend, AnswerForm(), "{" + " " * 200 + "}", json_object=True)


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
        start(frontend, AnswerForm(), **output)
