"""A marker counts only as its own token, where the syntax allows one, and outside code that quotes it."""

import pytest

from snugllm import SamplingParams, StructuredOutputsParams
from snugllm.spec.messages import Update
from snugllm.text.chat import ChatPrompt
from snugllm.text.dialects.form import TagForm
from snugllm.text.dialects.syntaxes import TOOL_SYNTAXES
from snugllm.text.tools import ToolUse
from tests.support.answers import SAVE, USE, calls_made_by, generate, plainly, read, result_of, whole
from tests.support.tokenisers import END, MARKERS, frontend_of, save_tokeniser
from tests.support.tools import CALLS, OSLO, TOOLS, with_arguments

each_syntax = pytest.mark.parametrize("name", TOOL_SYNTAXES)
bare_syntaxes = pytest.mark.parametrize("name", [name for name, each in TOOL_SYNTAXES.items() if each.argument])
TRAIN = [("find_train", OSLO)]


def saving(text):
    return [("save", {"text": text, "path": "a.md"})]


def write(name, calls):
    return TOOL_SYNTAXES[name].write(calls)


@each_syntax
def test_a_marker_in_plain_tokens_is_text_where_it_has_a_token(name):
    text = f"<think>a</think>{CALLS[name]}"
    assert read(name, plainly(text), markers=MARKERS) == ("", text, [])
    thought = "It ends at </think>, I think."
    assert read(name, plainly(thought) + "</think>Yes", reasoning="open", markers=MARKERS) == (thought, "Yes", [])


@bare_syntaxes
def test_a_value_holds_anything_in_plain_tokens(name):
    """As tokens, these markers would end the value and the call."""
    value = TOOL_SYNTAXES[name].argument.tail + CALLS[name].partition("Oslo")[2] + CALLS[name][:-1]
    assert read(name, write(name, saving(plainly(value))), markers=MARKERS) == ("", "", saving(value))


def test_granite_calls_in_plain_tokens_or_with_the_token_that_it_has():
    for opener in ("<tool_call>", "<|tool_call|>"):
        text = CALLS["granite"].replace("<tool_call>", opener)
        assert read("granite", text, markers=["<|tool_call|>"]) == ("", "", TRAIN)
    assert read("granite", plainly(text), markers=["<|tool_call|>"]) == ("", text, [])


@each_syntax
def test_a_file_may_hold_markers_and_whole_calls(name):
    markers = TOOL_SYNTAXES[name].markers
    files = [
        *(f'TAG = "{marker}"\nprint(TAG)' for marker in markers),
        *(f"{marker}\n" for marker in markers),
        "\n".join(markers),
        f"Write this:\n{CALLS[name]}\nand no more.",
        CALLS[name] + CALLS[name],
        write(name, saving("inner")),
    ]
    for file in files:
        calls = [*saving(file), *TRAIN]
        assert read(name, write(name, calls)) == ("", "", calls)


@bare_syntaxes
def test_a_file_that_is_cut_off_after_a_closer_does_not_look_complete(name):
    text = write(name, saving(f"Write this:\n{CALLS[name]}\nand no more.")).partition(" no more")[0]
    _, content, [(_, arguments)] = read(name, text, ending="length")
    assert (content, arguments.endswith("\\nand")) == ("", True)


@pytest.mark.parametrize("name", [name for name, each in TOOL_SYNTAXES.items() if not each.argument])
@pytest.mark.parametrize("placeholder", ["{...}", '{"to": <city>}', "<arguments>"])
def test_a_call_with_a_placeholder_is_text(name, placeholder):
    text = with_arguments(name, placeholder)
    assert read(name, text) == ("", text, [])


@each_syntax
def test_markers_in_prose_are_given_back(name):
    markers = (*TOOL_SYNTAXES[name].markers, "<think>", "</think>")
    for text in [
        *(f"Use {marker} here, or {marker}" for marker in markers),
        "See " + " and ".join(markers) + " there.",
        "See " + "".join(markers) + " there.",
        "See " + "...".join(markers) + " there.",
        f'Write {markers[0]}name{markers[1]} or {markers[0]}{{"name": <name>, "arguments": <object>}}.',
    ]:
        for ending in ("stop", "length"):
            assert read(name, text, ending=ending) == ("", text, [])
        assert read(name, f"Hm.</think>{text}", reasoning="open") == ("Hm.", text, [])


@pytest.mark.parametrize(
    ("state", "text", "reasoning", "content"),
    [
        ("open", "Is <think> a tag?</think>Yes.", "Is <think> a tag?", "Yes."),
        ("open", "It ends at `</think>`.</think>Yes.", "It ends at `</think>`.", "Yes."),
        ("open", "```\n<think>a</think>\n```\nSo.</think>Yes.", "```\n<think>a</think>\n```\nSo.", "Yes."),
        ("open", "```py\nx = 1</think>So:\n```py\nx = 2\n```", "```py\nx = 1", "So:\n```py\nx = 2\n```"),
        ("open", "A ` here</think>Use `x`.", "A ` here", "Use `x`."),
        ("open", "```\nx\n```</think>Yes.", "```\nx\n```", "Yes."),
        ("closed", "<think> and </think> are tags.", "", "<think> and </think> are tags."),
        ("closed", "<think>, for one.", "", "<think>, for one."),
        ("closed", "<think>Hm.</think>Yes.", "Hm.", "Yes."),
    ],
)
def test_reasoning_tags_count_only_at_the_ends_of_the_reasoning(state, text, reasoning, content):
    for name in ("hermes", None):
        assert read(name, text, reasoning=state) == (reasoning, content, [])


QUOTES = [
    "Like so:\n```\n{}\n```\nI ran nothing.",
    "```xml\n{}\n```",
    "~~~\n{}\n~~~\n",
    "````md\n```\ninner\n```\n{}\n````",
    "~~~\n```\n{}\n~~~",
    "1. First:\n    ```text\n    {}\n    ```\n2. Done.",
    "- ```\n  {}\n  ```",
    "> ```\n> {}\n> ```",
    "```\r\n{}\r\n```\r\n",
    "```py\nif x:\n    ```\nprint('```')\n{}\n```",
    "Like so: ```xml\n{}\n```",
    "```\n{}```\nDone.",
    "```\n{}\n``` That is one.",
    "```\n{}\n``` Done.",
    "```\n{}\n``` done",
    "```\n{}\n```Done!",
    "```\n{}\n```.",
    "~~~\n{}\n~~~, and so on",
    "```\n{}\n``` (an example)",
    "```md\n{0}\n``` xml\n{0}\n```",
    "```{}``` is one.",
    "```\n{0}\nor\n{0}\n```\nand\n```\n{0}\n```",
    "Write `{}` for that.",
    "Write `` {} `` for that.",
]


@each_syntax
@pytest.mark.parametrize("quote", QUOTES)
def test_an_example_is_no_call(name, quote):
    example = quote.format(CALLS[name])
    assert read(name, example) == ("", example, [])
    assert read(name, f"{example}\n{CALLS[name]}") == ("", example.rstrip(), TRAIN)
    assert read(name, f"{example}</think>Yes.", reasoning="open") == (example.strip(), "Yes.", [])


@each_syntax
def test_a_call_of_an_unknown_tool_is_text_only_if_its_sentence_goes_on(name):
    unknown = [("NAME", {"KEY": "VALUE"})]
    call = write(name, unknown)
    for text in (f"Write {call} to call.", f"Write {call}.", f"{write(name, unknown * 2)} makes two."):
        assert read(name, text) == ("", text, [])
        assert read(name, f"{text}\n{CALLS[name]}") == ("", text, TRAIN)
        assert read(name, f"{text}</think>Yes.", reasoning="open") == (text, "Yes.", [])
    assert read(name, f"One moment. {call}") == ("", "One moment.", unknown)
    assert read(name, f"{call}\nDone.").calls == unknown
    assert read(name, f"{write(name, unknown + TRAIN)} Done.").calls == unknown + TRAIN


@each_syntax
def test_an_example_that_is_only_sketched_is_no_call(name):
    start, _, end = CALLS[name].partition("Oslo")
    example = f"It starts so:\n```\n{start}...\n```\nand ends with {end} as you see."
    assert read(name, example) == ("", example, [])
    example = f"```\n{start}...\n```\nNow for real."
    assert read(name, f"{example}\n{CALLS[name]}") == ("", example, TRAIN)


@each_syntax
@pytest.mark.parametrize("opening", ["Here:\n```json\n", "~~~~\n~~~\n", "A stray ` and "])
def test_an_open_fence_quotes_only_in_an_answer_that_was_cut_off(name, opening):
    text = opening + CALLS[name]
    assert read(name, text) == ("", opening.rstrip(), TRAIN)
    assert read(name, text, reasoning="open") == (opening.rstrip(), "", TRAIN)
    assert read(name, text, ending="length") == ("", text, [])
    assert read(name, text + "END", stop="END") == ("", text, [])
    assert read(name, text, stop_token_ids=[0]) == ("", text, [])


@each_syntax
def test_a_stop_token_of_the_request_cuts_a_call_off(name):
    text = write(name, saving("half a file")).partition(" a file")[0]
    [(_, arguments)] = read(name, text, stop_token_ids=[0]).calls
    assert arguments.replace(" ", "") == '{"text":"half'
    assert generate(name, CALLS[name], stop_token_ids=[0]).ends_in_calls


def test_a_request_may_list_the_end_of_sequence_among_its_stop_tokens(tmp_path):
    frontend = frontend_of(save_tokeniser(tmp_path))
    prompt = ChatPrompt([1], TagForm(None, TOOL_SYNTAXES["hermes"], USE))
    stops = frontend.encode(f"{END}<|start|>")
    for last, calls in zip(stops, (TRAIN, []), strict=True):
        (generation,) = frontend.start(prompt, SamplingParams(stop_token_ids=stops))
        for token in frontend.encode(f"```\n{CALLS['hermes']}"):
            generation.advance(Update(0, token, None, 0))
        generation.advance(Update(0, last, "stop", 0))
        assert result_of(generation).calls == calls


@each_syntax
def test_a_fence_in_an_argument_neither_opens_nor_closes_one(name):
    for file in ("```py\nx = 1\n```\n", "a\n```\nb"):
        calls = [*saving(file), *TRAIN]
        assert read(name, write(name, calls)) == ("", "", calls)
        assert read(name, "```\n" + write(name, calls)) == ("", "```", calls)
        example = f"```\n{write(name, calls)}\n```"
        assert read(name, example) == ("", example, [])


@each_syntax
def test_a_fence_of_the_reasoning_ends_with_it(name):
    assert read(name, f"```\nx</think>{CALLS[name]}", reasoning="open") == ("```\nx", "", TRAIN)
    text = f"```\nx</think>{CALLS[name]}"
    assert read(name, text, reasoning="open", ending="length") == ("```\nx", CALLS[name], [])


@each_syntax
def test_code_streams_as_it_comes(name):
    for text in ('```py\nopener = "<tool_call>"\n{"a": 1}\nx = 1', f"```\n{CALLS[name]}\n```\nMore: `x`"):
        assert result_of(generate(name, text, ending=None)).content == text


@each_syntax
def test_an_answer_that_is_cut_off_keeps_what_was_held_back(name):
    for text in ("a <", "a </thi", "a \n\n", "<thi", "a\nfind_tr", 'a\n{"na', CALLS[name].partition("train")[0]):
        assert read(name, text, ending="length") == ("", text, [])
    assert read(name, "a </thi", reasoning="open", ending="length") == ("a </thi", "", [])


@each_syntax
def test_a_forced_call_is_never_quoted(name):
    required = ToolUse.parse([*TOOLS, SAVE], "required")
    calls = saving("```\n`</think>`\n```\n")
    assert read(name, f"```\n{write(name, calls)}", reasoning="open", use=required) == ("```", "", calls)
    for thought in ("A ` and", "```\nx"):
        text = f"{thought}</think>{write(name, calls)}"
        assert read(name, text, reasoning="open", use=required) == (thought, "", calls)
        assert read(name, text, reasoning="open", use=required, ending="length") == (thought, "", calls)


@each_syntax
def test_content_in_a_format_is_never_a_call(name):
    for content in (f"Say {CALLS[name]}", '{"name": "find_train", "arguments": {}}'):
        output = StructuredOutputsParams(choice=[content])
        assert read(name, content, structured_outputs=output, markers=[]) == ("", content, [])


@pytest.mark.parametrize("name", ["glm47", "qwen3_coder", "hermes", "minimax_m2", "gemma4"])
@pytest.mark.parametrize("repeated", ["{start}", "{bare_start}", "{call} and ", "\n```py\n{call}"])
def test_a_model_that_repeats_itself_costs_linear_time(name, repeated):
    """Each repeat tempts the parser to look as far as the end of the answer."""
    start = CALLS[name].partition("Oslo")[0]
    bare_start = start.replace(TOOL_SYNTAXES[name].openers[0], "\n")
    text = repeated.format(call=CALLS[name], start=start, bare_start=bare_start)
    short = calls_made_by(lambda: generate(name, text * 15, cut=whole))
    long = calls_made_by(lambda: generate(name, text * 60, cut=whole))
    assert long < 5 * short
