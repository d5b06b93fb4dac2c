"""These properties hold for every syntax, with tokens for its markers and without. The texts have fixed seeds."""

import json
import re
from random import Random

import pytest

from snugllm.text.dialects.markup import words
from snugllm.text.dialects.syntaxes import TOOL_SYNTAXES
from snugllm.text.pieces import Answer
from snugllm.text.tools import ToolUse
from tests.support.answers import TEXT, at_random, generate, plainly, result_of, whole
from tests.support.tokenisers import MARKERS, THINK, THINK_END
from tests.support.tools import CALLS, TOOLS, tool

pytestmark = [
    pytest.mark.parametrize("name", TOOL_SYNTAXES),
    pytest.mark.parametrize("markers", [MARKERS, []], ids=["markers are tokens", "markers are text"]),
]

ROUNDS = 60
PUT = tool("put", first=TEXT, second=TEXT, list={"type": "array"}, map={"type": "object"}, count={"type": "number"})
USE = ToolUse.parse([*TOOLS, PUT])
CHARACTERS = [*"ab \n\n<>/\"'\\{}[],:`é🙂\t\r\x00\ufffd", "```", "\n```\n", "\n~~~\n", "null", "2"]


def fragments_of(name):
    """Return markers, the runs of them that the syntax has, and a whole call."""
    syntax = TOOL_SYNTAXES[name]
    parts = [syntax.section_head, syntax.section_tail, *syntax.call, *(syntax.argument or ())]
    keys = [syntax.argument.head + key + syntax.argument.middle for key in ("first", "k")] if syntax.argument else []
    return [THINK, THINK_END, *syntax.markers, *parts, *(word for part in parts for word in words(part)), *keys]


def draw_text(random, fragments, most=8):
    return "".join(random.choice(random.choice([fragments, CHARACTERS])) for _ in range(random.randint(0, most)))


def draw_calls(random, name):
    def text():
        return draw_text(random, [*fragments_of(name), CALLS[name]])

    def key():
        return text().replace('<|"|>', "")  # It would end one of Gemma's keys.

    def arguments():
        others = {"second": text(), "list": [text(), None, [1.5]], "map": {key(): text()}, "count": -2}
        pairs = [("first", text()), *random.sample(list(others.items()), random.randint(0, 3))]
        random.shuffle(pairs)
        return dict(pairs)

    return [("put", arguments()) for _ in range(random.randint(1, 2))]


def is_ambiguous(name, value):
    """Say whether a call with a bare string is also what the syntax writes for other calls."""
    syntax = TOOL_SYNTAXES[name]
    if syntax.quote:  # Its marker may end a string before a comma, or where the call could end.
        marker = re.escape(syntax.quote)
        if isinstance(value, dict | list):
            return any(is_ambiguous(name, each) for each in (value.values() if isinstance(value, dict) else value))
        return bool(
            re.search(
                rf"{marker}[]}}\s]*(?:,|<tool_call|[]}}]\s*(?:\n|<\|tool_call))",
                str(value).replace(CALLS[name], "WHOLE"),
            )
        )
    if syntax.argument is None or not isinstance(value, str):
        return False
    head, middle, tail = (r"\s*".join(map(re.escape, words(part))) for part in syntax.argument)
    call_end = "|".join(map(re.escape, syntax.enders))
    key = rf"{head}[^<\n]*\s*{middle}"
    more_arguments = rf"{tail}\s*{key}"
    more_calls = rf"(?s:(?:{call_end}|WHOLE).*{re.escape(words(syntax.call.head)[-1])}[^<]*{key})"
    then_a_whole_call = rf"{tail}\s*(?:(?:{call_end})\s*)+WHOLE"
    return bool(re.search(f"{more_arguments}|{more_calls}|{then_a_whole_call}", value.replace(CALLS[name], "WHOLE")))


def test_any_arguments_come_back(name, markers):
    random = Random(0)
    excluded = 0
    for _ in range(ROUNDS):
        calls = draw_calls(random, name)
        if any(is_ambiguous(name, value) for _, arguments in calls for value in arguments.values()):
            excluded += 1
            continue
        text = "<think>Hm.</think>So." + TOOL_SYNTAXES[name].write(calls)
        generation = generate(name, text, cut=at_random(random), markers=markers, use=USE)
        assert result_of(generation) == ("Hm.", "So.", calls), text
        assert generation.ends_in_calls
    assert excluded < ROUNDS / 10


def test_any_text_without_a_call_comes_back_whole(name, markers):
    """A call needs a tool's name. These texts have none, unless it is quoted or its markers are not their tokens."""
    random = Random(1)
    fragments = [each for each in fragments_of(name) if not re.search("first|functions?(?![=>])", each)]
    for _ in range(ROUNDS):
        text = "(" + re.sub(r"(?<![\w▁<|/｜])(a|b|null|2|é)+", "?", draw_text(random, fragments, most=16))
        spelt = text + random.choice(["", f"\n`````\n{CALLS[name]}\n`````\n" * ("`" not in text and "~" not in text)])
        spelt += plainly(CALLS[name]) * (bool(markers) and name != "qwen3_coder")
        ending = random.choice(["stop", "length"])
        generation = generate(name, spelt, cut=at_random(random), markers=markers, use=USE, ending=ending)
        text = "".join(generation.texts)
        assert result_of(generation) == ("", text, []), text
        assert text == spelt.replace(plainly("<"), "<")


def test_every_split_gives_the_same_result(name, markers):
    """The texts are good answers with parts dropped, repeated and swapped for markers."""
    random = Random(2)
    noise = fragments_of(name)
    for _ in range(ROUNDS):
        text = draw_text(random, [THINK, THINK_END]) + TOOL_SYNTAXES[name].write(draw_calls(random, name)[:1])
        text += draw_text(random, [CALLS[name]], most=3)
        for _ in range(random.randint(0, 3)):
            at = random.randrange(len(text) + 1)
            text = text[:at] + draw_text(random, noise, most=2) + text[max(0, at + random.randint(-9, 30)) :]
        options = {
            "markers": markers,
            "reasoning": random.choice([None, "open", "possible", "closed"]),
            "use": random.choice([USE, USE, ToolUse.parse([PUT], "required")]),
            "ending": random.choice(["stop", "length"]),
            "stop": random.choice([None, None, "ab", ["> ", "``a"]]),
        }
        results = []
        for cut in (whole, list, at_random(random)):
            generation = generate(name, text, cut=cut, **options)
            answer = Answer.of(generation.pieces)
            calls = [(call.name, call.arguments) for call in answer.calls]
            results.append((answer.reasoning, answer.content, calls, "".join(generation.texts), generation.stop_string))
            if generation.ends_in_calls:
                assert all(isinstance(json.loads(arguments), dict) for _, arguments in calls), text
        assert results == results[:1] * 3, (text, options)
