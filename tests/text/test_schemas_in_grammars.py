"""Grammars follow schemas as pydantic and Zod write them. jsonschema is the judge of what fits."""

import datetime
import decimal
import email.headerregistry
import enum
import ipaddress
import itertools
import json
import math
import pathlib
import random
import re
import urllib.parse
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from snugllm import BadInputError
from snugllm.text.dialects.form import TagForm
from snugllm.text.dialects.syntaxes import TOOL_SYNTAXES
from tests.support.grammars import accepts, answer_to, form_of, start, wander
from tests.support.tokenisers import END, frontend_of, save_tokeniser


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    good: bool = True


class Tree(pydantic.BaseModel):
    name: str
    branches: list["Tree"] = []


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


def of_pydantic(kind):
    return pydantic.create_model("Answer", v=(kind, ...)).model_json_schema()


def of_zod(schema):
    root = {"type": "object", "properties": {"v": schema}, "required": ["v"], "additionalProperties": False}
    return {"$schema": "http://json-schema.org/draft-07/schema#", **root}


def text(**keywords):
    return {"type": "string", **keywords}


def record(keys, **keywords):
    return {"type": "object", "propertyNames": keys, "additionalProperties": {"type": "number"}, **keywords}


EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
DURATION = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
MONEY = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"
UUID = "123e4567-e89b-42d3-a456-426614174000"
POINT = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"], "additionalProperties": False}

# A schema, values of its property v that fit, and values that do not.
CASES = {
    "union with tags": (
        of_pydantic(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]),
        [{"lives": 3, "kind": "cat"}, {"kind": "dog"}],
        [{}, {"kind": "cat", "lives": "x"}],
    ),
    "recursion": (of_pydantic(Tree), [{"branches": [{"name": "b"}], "name": "a"}], [{"name": "a", "branches": [{}]}]),
    "set of an enum": (of_pydantic(set[Colour]), [[], ["blue", "red"]], [["red", "red"], ["green"]]),
    "keys of an enum": (of_pydantic(dict[Colour, int]), [{}, {"blue": 1, "red": 2}], [{"green": 1}]),
    "tuple": (of_pydantic(tuple[int, str]), [[1, "a"]], [[1], ["a", 1], [1, "a", 2]]),
    "path": (of_pydantic(pathlib.Path), ["/a/b"], [1]),
    "network": (of_pydantic(ipaddress.IPv4Network), ["10.0.0.0/8"], [1]),
    "any address": (of_pydantic(pydantic.IPvAnyAddress), ["10.0.0.1", "::1"], ["here"]),
    "UUID 4": (of_pydantic(pydantic.UUID4), [UUID], [UUID.replace("42d3", "12d3")]),
    "decimal": (of_pydantic(decimal.Decimal), [1.5, "1.50"], [[]]),
    "64 bits": (of_pydantic(pydantic.conint(ge=-(2**63), lt=2**64)), [-(2**63), 0, 2**64 - 1], [2**64, -(2**63) - 1]),
    "multiples": (of_pydantic(pydantic.confloat(multiple_of=0.25, gt=0)), [0.75, 2], [0, 0.3]),
    "decimal's pattern": (of_zod(text(pattern=MONEY)), ["-123.45", "7"], ["-.", ""]),
    "record": (of_zod(record(text())), [{"a b": 1.5, "c": 2}], [{"a": "x"}]),
    "record of long keys": (of_zod(record({"minLength": 2}, maxProperties=2)), [{"ab": 1}], [{"a": 1}]),
    "record of UUIDs": (of_zod(record(text(format="uuid"))), [{UUID: 1}], [{"a": 1}]),
    "whole record": (of_zod(record(text(enum=["a", "b"]), required=["a", "b"])), [{"a": 1, "b": 2}], [{"a": 1}]),
    "email": (of_zod(text(format="email", pattern=EMAIL)), ["a.b@c.org"], [".a@c.org", "a..b@c.org", "a"]),
    "duration": (of_zod(text(format="duration", pattern=DURATION)), ["P1W", "P1DT2.5S"], ["P", "P1DT", "P1D2W"]),
    "password": (of_zod(text(pattern=r"^(?=.*[A-Z])(?=.*\d).{4,}$", maxLength=6)), ['A"\\1'], ["abc1", "Abcdef1"]),
    "own format": (of_zod(text(format="e164", pattern=r"^\+[1-9]\d{6,14}$")), ["+4712345678"], ["12"]),
    "needless escapes": (of_zod(text(pattern=r"^a\<b\>\_\é")), ["a<b>_é!"], ["ab"]),
    "optional": (of_zod({"anyOf": [{"anyOf": [{"not": {}}, text()]}, {"type": "null"}]}), ["a", None], [1]),
    "positive": (of_pydantic(pydantic.PositiveFloat), [1e-05, 0.5, 2.5e30], [0, -1e-05]),
    "any double": (of_zod({"type": "number", "minimum": -1.79e308, "maximum": 1.79e308}), [-0.5, 10**30], ["a"]),
    "old tuple": (of_zod({"type": "array", "items": [text()], "additionalItems": POINT}), [["a", {"x": 1}]], [[1]]),
    "reuse": (
        of_zod({"type": "object", "properties": {"a": POINT, "b": {"$ref": "#/properties/v/properties/a"}}}),
        [{"b": {"x": 1}, "a": {"x": 2}}],
        [{"b": {}}],
    ),
    "one or two": (
        of_zod({"type": "object", "properties": {"a": {}, "b": {}, "c": {}}, "minProperties": 1, "maxProperties": 2}),
        [{"c": 1}, {"d": 1, "a": 2}],
        [{}, {"a": 1, "b": 2, "d": 3}],
    ),
    "patterns for keys": (
        of_zod({**POINT, "patternProperties": {"^x": {"type": "integer", "maximum": 5}, "^y": text()}}),
        [{"x": 1, "yes": "a", "x2": 5}],
        [{"x": 6}, {"x": 1, "y": 1}, {"x": 1, "z": 1}],
    ),
    "anchors": (
        of_zod({"type": "array", "items": {"$ref": "#point"}}) | {"definitions": {"p": {"$id": "#point", **POINT}}},
        [[{"x": 1}]],
        [[1]],
    ),
}


@pytest.fixture(scope="module")
def frontend(tmp_path_factory):
    return frontend_of(save_tokeniser(tmp_path_factory.mktemp("tokeniser")))


@pytest.mark.parametrize("case", CASES)
def test_a_format_allows_what_fits_and_nothing_else(frontend, case):
    schema, right, wrong = CASES[case]
    matcher = start(frontend, TagForm(), json=schema)[1]
    for value in (*right, *wrong):
        assert accepts(frontend, matcher, json.dumps({"v": value}, ensure_ascii=False)) == (value in right), value
    for seed in range(3):
        answer = wander(frontend, TagForm(), seed, ['"', "}", "]", "@a.bc", "A1"], json=schema)
        jsonschema.validate(json.loads(answer.content), schema)


@pytest.mark.parametrize("name", ["hermes", "glm47", "qwen3_coder", "minimax_m2"])
@pytest.mark.parametrize("case", CASES)
def test_a_strict_tool_takes_the_same_schemas(frontend, name, case):
    schema, right, wrong = CASES[case]
    form = form_of(name, schema, strict=True)
    write = TOOL_SYNTAXES[name].write
    (call,) = answer_to(frontend, form, frontend.encode(write([("act", {"v": right[0]})]))).calls
    assert json.loads(call.arguments) == {"v": right[0]}
    if name == "hermes" or isinstance(right[0], dict | list):
        matcher = start(frontend, form)[1]
        assert not any(accepts(frontend, matcher, write([("act", {"v": value})])) for value in wrong)


@pytest.mark.parametrize("case", CASES)
def test_strings_between_markers_are_held_to_the_same_schemas(frontend, case):
    schema, right, wrong = CASES[case]
    form = form_of("gemma4", schema, strict=True)
    write = TOOL_SYNTAXES["gemma4"].write
    for value in right:
        (call,) = answer_to(frontend, form, frontend.encode(write([("act", {"v": value})]))).calls
        assert json.loads(call.arguments) == {"v": value}
    matcher = start(frontend, form)[1]
    assert not any(accepts(frontend, matcher, write([("act", {"v": value})])) for value in wrong)
    for call in wander(frontend, form, 0, ['<|"|>', "}", "]", END, "@a.bc", "A1"]).calls:
        jsonschema.validate(json.loads(call.arguments), schema)


@pytest.mark.parametrize(
    ("name", "judge", "samples"),
    [
        ("date", datetime.date.fromisoformat, ["2024-02-29", "2000-02-29", "1999-12-31"]),
        ("time", datetime.time.fromisoformat, ["23:59:59Z", "08:00:00.25-03:30"]),
        ("date-time", datetime.datetime.fromisoformat, ["2026-04-30T12:00:00+02:00"]),
        ("duration", pydantic.TypeAdapter(datetime.timedelta).validate_python, ["P2W", "P1Y2DT3M", "PT5S"]),
        ("ipvanyaddress", ipaddress.ip_address, ["10.0.0.255", "::", "fe80::1:2", "1:2:3:4:5:6:7:8"]),
        ("uuid4", pydantic.TypeAdapter(pydantic.UUID4).validate_python, [UUID]),
        ("uri", urllib.parse.urlsplit, ["https://example.org/a%20b?c=d#e", "mailto:a@example.org"]),
        ("email", lambda text: email.headerregistry.Address(addr_spec=text), ["a.b+c@mail.example.org"]),
    ],
)
def test_a_format_between_markers_takes_samples_and_only_what_python_reads(frontend, name, judge, samples):
    matcher = start(frontend, form_of("gemma4", of_zod(text(format=name)), strict=True))[1]
    draw = random.Random(0)
    for sample in samples:
        places = draw.choices(range(len(sample)), k=60)
        changed = [sample[:at] + draw.choice(["", *"0139:.- ["]) + sample[at + 1 :] for at in places]
        allowed = [
            value
            for value in (sample, *changed)
            if accepts(frontend, matcher, TOOL_SYNTAXES["gemma4"].write([("act", {"v": value})]))
        ]
        assert sample in allowed
        for value in allowed:
            judge(value)


@pytest.mark.parametrize(
    "keywords",
    [
        {"exclusiveMinimum": 0},
        {"minimum": 0, "maximum": 1},
        {"exclusiveMinimum": -1, "exclusiveMaximum": 1},
        {"exclusiveMinimum": 1e-5, "maximum": 0.05},
        {"minimum": -3000, "exclusiveMaximum": -2e-7},
        {"minimum": 20, "maximum": 10**25},
        {"maximum": 0},
    ],
    ids=str,
)
def test_a_number_in_a_range_may_have_an_exponent(frontend, keywords):
    schema = {"type": "number", **keywords}
    matcher = start(frontend, TagForm(), json=schema)[1]
    validator = jsonschema.Draft202012Validator(schema)
    exponents = ["e-300", "e-100", "e-19", "e-07", "e-05", "E-5", "e-2", "e-1", "e0", "e1", "e3", "e+25", "e+120"]
    for sign, digits, exponent in itertools.product(["", "-"], ["1", "1.0", "1.5", "2", "3", "5", "9.99"], exponents):
        number = sign + digits + exponent
        assert accepts(frontend, matcher, number) == validator.is_valid(float(number)), number
    for number in ("1e-999", "1e999", "-1e999", "9.99999999999999999e-1", "1.00000000000000001e-5"):
        is_right = math.isfinite(float(number)) and validator.is_valid(float(number))
        assert is_right or not accepts(frontend, matcher, number), number


@pytest.mark.parametrize("keywords", [{"type": "integer"}, {"type": "number", "multipleOf": 0.5}], ids=str)
def test_an_exponent_makes_no_fraction_of_a_whole_number_or_a_multiple(frontend, keywords):
    matcher = start(frontend, TagForm(), json={"minimum": 0, **keywords})[1]
    assert (accepts(frontend, matcher, "2"), accepts(frontend, matcher, "2e-1")) == (True, False)


@pytest.mark.parametrize("name", ["hermes", "glm47"])
def test_a_tool_may_be_a_reference(frontend, name):
    form = form_of(name, Tree.model_json_schema(), strict=True)
    matcher = start(frontend, form)[1]
    assert accepts(frontend, matcher, form.syntax.write([("act", {"branches": [{"name": "b"}], "name": "a"})]))
    assert not accepts(frontend, matcher, form.syntax.write([("act", {"branches": []})]))


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder"])
@pytest.mark.parametrize(
    ("schema", "value", "cause"),
    [
        ({"type": "array", "items": text(), "uniqueItems": True}, ["a", "b"], "uniqueItems"),
        ({"type": "array", "items": text(pattern=r"(?<!x)y")}, ["y"], "look-behind"),
        ({"type": "array", "items": text(pattern=r"(a)\1")}, ["aa"], "escape"),
        ({"type": "array", "items": text(pattern="a?" * 30_000)}, ["a"], "32,768"),
        ({"type": "object", "patternProperties": {r"\bx": {}}, "additionalProperties": False}, {"x": 1}, "escape"),
        ({"type": "integer", "not": {"const": 1}}, 2, "not"),
        ({"type": "integer", "if": {"minimum": 1}, "then": {"maximum": 5}}, 2, "if"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1.5, "oneOf"),
        ({"type": "integer", "multipleOf": 999_999_937, "minimum": 5}, 999_999_937, "fuel"),
        ({"type": "int", "required": True}, 1, "type"),
        ({"$ref": "https://example.com/other.json"}, 1, "other.json"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, 1, "Unsatisfiable"),
        ({"enum": []}, 1, "Unsatisfiable"),
    ],
)
def test_only_a_strict_tool_is_refused_for_a_keyword(frontend, name, schema, value, cause):
    parameters = {"type": "object", "properties": {"v": schema, "n": {"type": "integer"}}, "required": ["v"]}
    with pytest.raises(BadInputError, match=cause):
        start(frontend, form_of(name, parameters, strict=True))
    form = form_of(name, parameters)
    matcher = start(frontend, form)[1]
    assert accepts(frontend, matcher, form.syntax.write([("act", {"n": 1, "v": value})]))
    assert not accepts(frontend, matcher, form.syntax.write([("act", {"n": "x", "v": value})]))
    assert not accepts(frontend, matcher, form.syntax.write([("act", {"n": 1})]))


def test_random_patterns_with_look_ahead_match_as_in_python(frontend):
    rng = random.Random(0)

    def sequence(depth):
        atoms = ["a", "b", ".", "[^a]", r"[\w-]", r"\d", '"', r"\\"]
        items = [rng.choice(atoms) + rng.choice(["", "", "*", "+?", "?", "{1,2}"]) for _ in range(rng.randint(1, 2))]
        if depth:
            group = f"({rng.choice(['?=', '?!', '?:'])}{sequence(depth - 1)}|{sequence(0)})"
            items.insert(rng.randint(0, len(items)), group)
        return "".join(items) + rng.choice(["", "", "$"])

    for _ in range(40):
        pattern = rng.choice(["", "^"]) + "(?=.|$)" + sequence(2)
        schema = {"anyOf": [text(pattern=pattern), {"type": "null"}]}
        matcher = start(frontend, TagForm(), json=schema)[1]
        for _ in range(40):
            sample = "".join(rng.choices('aab1-"\\', k=rng.randint(0, 5)))
            assert accepts(frontend, matcher, json.dumps(sample)) == bool(re.search(pattern, sample)), (pattern, sample)
