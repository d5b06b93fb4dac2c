"""Large and hostile formats are tried in a child with little memory and stack, which a fault may kill."""

import json
import multiprocessing
import resource
import threading

import psutil
import pytest

from snugllm import BadInputError
from snugllm.text.dialects.form import TagForm
from snugllm.text.dialects.syntaxes import TOOL_SYNTAXES
from snugllm.text.schemas import require_depth
from snugllm.text.tools import FunctionTool, ToolUse
from tests.support.grammars import allowed_tokens, form_of, start
from tests.support.tokenisers import frontend_of, save_tokeniser

TEXT = {"type": "string"}
LINKS = {
    "$ref": lambda to: to,
    "allOf": lambda to: {"allOf": [to]},
    "anyOf": lambda to: {"anyOf": [to, {"type": "null"}]},
    "properties": lambda to: {"type": "object", "properties": {"a": to}, "maxProperties": 2},
    "items": lambda to: {"type": "array", "items": to},
}


def chain(length, link):
    definitions = {f"d{place}": LINKS[link]({"$ref": f"#/$defs/d{place + 1}"}) for place in range(length)}
    return {"$defs": definitions | {f"d{length}": TEXT}, "$ref": "#/$defs/d0"}


def anchored_chain(length):
    definitions = {f"d{place}": {"$anchor": f"a{place}", "$ref": f"#a{place + 1}"} for place in range(length)}
    return {"$defs": definitions | {"last": {"$anchor": f"a{length}"}}, "$ref": "#a0"}


def chain_met_from_its_end(length):
    """Snug meets the optional properties first, each a step from the last. llguidance begins with the required one."""
    steps = {f"p{place}": {"$ref": f"#/$defs/d{place}"} for place in reversed(range(length))}
    return {"$defs": chain(length, "items")["$defs"], "type": "object", "properties": steps, "required": ["p0"]}


def wide(count, **keywords):
    return {"type": "object", "properties": {f"key{number}": TEXT | keywords for number in range(count)}}


def tools(count, arguments, choice="required"):
    offered = [{"function": {"name": f"tool{number}", "parameters": wide(arguments)}} for number in range(count)]
    return TagForm(None, TOOL_SYNTAXES["hermes"], ToolUse.parse(offered, choice))


# Each makes a form or an output, and has a part of its refusal or else None.
CASES = {
    **{f"long chain of {link}": (lambda link=link: {"json": chain(20_000, link)}, "128 levels") for link in LINKS},
    **{f"usual chain of {link}": (lambda link=link: {"json": chain(60, link)}, None) for link in LINKS},
    "longest chain": (lambda: {"json": chain(125, "properties")}, None),
    "chain as text": (lambda: {"json": json.dumps(chain(20_000, "$ref"))}, "128 levels"),
    "chain in a tool": (
        lambda: form_of(
            "glm47", {"properties": {"a": {"$ref": "#/$defs/d0"}}, "$defs": chain(20_000, "items")["$defs"]}
        ),
        "128 levels",
    ),
    "chain of anchors": (lambda: {"json": anchored_chain(10_000)}, "128 levels"),
    "chain met from its end": (lambda: {"json": chain_met_from_its_end(3000)}, "512 rules"),
    "regex of 60 kB": (lambda: {"regex": "a?" * 30_000}, "32,768 characters"),
    "regex of optional parts": (lambda: {"regex": "(a|)" * 8000}, "1,000 repetitions"),
    "regex of Unicode classes": (lambda: {"regex": r"\pL?" * 900}, "256 Unicode classes"),
    "regex that ignores case": (lambda: {"regex": "(?i)" + r"[\x00-\x{10ffff}]" * 1000}, "ignore case"),
    "regex of nested groups": (lambda: {"regex": "(" * 10_000 + "a" + ")" * 10_000}, "nest"),
    "regex with a huge count": (lambda: {"regex": "a{999999999}"}, None),
    "pattern of 60 kB": (lambda: {"json": TEXT | {"pattern": "a?" * 30_000}}, "32,768 characters"),
    "pattern of nested look-aheads": (
        lambda: {"json": TEXT | {"pattern": "(?=" * 5000 + "a" + ")" * 5000}},
        "32 levels",
    ),
    "pattern that doubles": (lambda: {"json": TEXT | {"pattern": "(?:(?=a)|b)" * 900}}, "too many parts"),
    "10,000 properties": (lambda: {"json": wide(10_000)}, "5,000 properties"),
    "5,000 properties": (lambda: {"json": wide(5000)}, None),
    "4 MB of descriptions": (lambda: {"json": wide(1000, description="x" * 4000)}, None),
    "4 MB of subschemas": (lambda: {"json": {"anyOf": [wide(100) for _ in range(1200)]}}, "20,000 subschemas"),
    "4 MB in a constant": (lambda: {"json": {"const": "a" * 4_000_000}}, "1,048,576 characters"),
    "alternatives that multiply": (
        lambda: {"json": {"allOf": [{"anyOf": [wide(1), wide(2)]} for _ in range(40)]}},
        "20,000 subschemas",
    ),
    "huge counts": (
        lambda: {"json": {"type": "array", "minItems": 10**12, "items": TEXT | {"maxLength": 10**12}}},
        None,
    ),
    "huge choice": (lambda: {"choice": list(map(str, range(400_000)))}, "50,000 choices"),
    "huge enum": (lambda: {"json": {"enum": list(range(400_000))}}, "50,000 choices"),
    "long enum": (lambda: {"json": {"enum": [f"city {number}" for number in range(20_000)]}}, None),
    "1,024 tools": (lambda: tools(1024, 5), None),
    "1,024 large tools": (lambda: tools(1024, 100), "20,000 subschemas"),
}


@pytest.fixture(scope="module")
def frontend(tmp_path_factory):
    made = frontend_of(save_tokeniser(tmp_path_factory.mktemp("tokeniser")))
    assert made.grammar_tokenizer
    return made


def try_within_caps(frontend, make, pipe):
    def attempt():
        given = make()
        form, output = (given, {}) if isinstance(given, TagForm) else (TagForm(), given)
        try:
            matcher = start(frontend, form, **output)[1]
        except BadInputError as error:
            pipe.send(f"refused: {error}")
            return
        for _ in range(20):
            allowed = allowed_tokens(matcher).tolist()
            matcher.consume_token(next((token for token in frontend.encode('"{') if token in allowed), allowed[-1]))
        pipe.send(matcher.get_error() or "served")

    room = psutil.Process().memory_info().vms + 2**29
    for limit, most in ((resource.RLIMIT_AS, room), (resource.RLIMIT_CPU, 20), (resource.RLIMIT_CORE, 0)):
        resource.setrlimit(limit, (most, most))
    threading.stack_size(2**21)  # This is what threads get under `ulimit -s unlimited`.
    thread = threading.Thread(target=attempt)
    thread.start()
    thread.join()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("case", CASES)
def test_a_large_format_is_refused_by_its_limit_or_served_in_little_memory(frontend, case, monkeypatch):
    make, cause = CASES[case]
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=try_within_caps, args=(frontend, make, theirs), daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0
    assert ours.poll()
    outcome = ours.recv()
    assert outcome == "served" if cause is None else outcome.startswith("refused") and cause in outcome


def test_tools_that_need_no_grammar_have_none_of_its_limits():
    assert len(tools(1024, 100, "auto").tools.offered) == 1024
    tool = FunctionTool(
        "act", "", {"properties": {"a": {"$ref": "#/$defs/d0"}}, "$defs": chain(1000, "anyOf")["$defs"]}
    )
    assert "null" in tool.types_of("a")


@pytest.mark.parametrize(
    ("reference", "name"),
    [("#/$defs/count", {}), ("#count", {"$anchor": "count"}), ("count.json", {"$id": "count.json"})],
)
def test_an_argument_has_the_type_that_any_kind_of_reference_names(reference, name):
    schema = {
        "type": "object",
        "properties": {"a": {"$ref": reference}},
        "$defs": {"count": {"type": "integer", **name}},
    }
    assert FunctionTool("act", "", schema).types_of("a") == {"number"}


@pytest.mark.parametrize(
    ("own_id", "reference", "expected"),
    [("", "http://[x#/$defs/count", set()), ("http://[x", "#/$defs/count", {"number"})],
)
def test_an_address_that_is_no_url_does_not_stop_the_reading_of_types(own_id, reference, expected):
    schema = {"$id": own_id, "properties": {"a": {"$ref": reference}}, "$defs": {"count": {"type": "integer"}}}
    assert FunctionTool("act", "", schema).types_of("a") == expected


def test_depth_counts_objects_and_arrays_wherever_they_stand():
    value = [1, "a", {"b": [[], None, {"c": [2]}]}, []]
    require_depth(value, 5, "It")
    with pytest.raises(BadInputError, match="more than 4 levels"):
        require_depth(value, 4, "It")
