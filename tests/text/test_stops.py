"""Stop strings end the answer and spare the reasoning, at a cost that does not grow with their size."""

import pytest

from snugllm.text.dialects.syntaxes import TOOL_SYNTAXES
from snugllm.text.parsing.stops import StopFilter
from tests.support.answers import calls_made_by, generate, read, result_of, whole
from tests.support.tools import CALLS, OSLO


@pytest.mark.parametrize("cut", [whole, list])
@pytest.mark.parametrize("name", [None, "glm47"])
@pytest.mark.parametrize(
    ("state", "text", "stop", "unparsed", "reasoning", "content"),
    [
        ("open", "Q: two. Easy.</think>14 Q: next", "Q:", "Q: two. Easy.</think>14 ", "Q: two. Easy.", "14 "),
        ("possible", "\n<think>a\nb\n</think>\n\n14\nc", "\n", "\n<think>a\nb\n</think>\n\n14", "a\nb", "14"),
        ("possible", "14 Q: next", "Q:", "14 ", "", "14 "),
        ("closed", "\n14\nc", "\n", "\n14", "", "14"),
        ("open", "a</think>b>b", ">b", "a</think>b", "a", "b"),
        ("open", "```\nQ:</think>14 Q: next", "Q:", "```\nQ:</think>14 ", "```\nQ:", "14 "),
        ("open", "14 Q: next", "Q:", "14 Q: next", "14 Q: next", "14 "),  # The reasoning is the answer too.
        (None, "<think>Q:</think>14", "Q:", "<think>", "", "<think>"),
    ],
)
def test_a_stop_string_ends_only_the_answer(cut, name, state, text, stop, unparsed, reasoning, content):
    generation = generate(name, text, cut=cut, reasoning=state, stop=stop)
    assert result_of(generation) == (reasoning, content, [])
    assert ("".join(generation.texts), generation.stop_string, generation.finish_reason) == (unparsed, stop, "stop")


def test_reasoning_that_is_cut_off_has_met_no_stop_string():
    generation = generate(None, "Q: two. Q", reasoning="open", stop="Q:", ending="length")
    assert "".join(generation.texts) == "Q: two. Q"
    assert (generation.stop_string, generation.finish_reason) == (None, "length")


def test_the_request_ends_with_the_token_that_completes_a_stop_string():
    generation = generate(None, "Q:</think>14 Q: next", reasoning="open", stop="Q:")
    assert len(generation.token_ids) == len("Q:") + 1 + len("14 Q:")


@pytest.mark.parametrize("name", TOOL_SYNTAXES)
def test_a_call_belongs_to_the_answer(name):
    text = f"To Oslo? END{CALLS[name]}"
    assert read(name, text, reasoning="open", stop="END") == ("To Oslo? END", "", [("find_train", OSLO)])
    cut = '{"to":"' if name == "gemma4" else '{"to": "'
    assert read(name, text, reasoning="open", stop="Oslo") == ("To Oslo? END", "", [("find_train", cut)])


@pytest.mark.parametrize(
    "stops",
    [
        ["a" * 1022 + f"{number:02}" for number in range(64)],
        ["a" * 16 * number + "b" + "a" * (1023 - 16 * number) for number in range(64)],
        ["a" + f"{number:02}" + "a" * 1021 for number in range(64)],
    ],
)
def test_long_stop_strings_that_nearly_match_are_cheap(stops):
    stop_filter = StopFilter(stops)
    text = ("a" * 1100 + "c") * 2
    shown = []
    assert calls_made_by(lambda: shown.extend(map(stop_filter.push, text))) < 30 * len(text)
    assert "".join(shown) == text
    assert calls_made_by(lambda: StopFilter(stops)) < 10  # The answers of a request share the set-up.
