"""The prompts of DeepSeek-V4, which publishes no template. llama.cpp has a port for each of its two releases."""

import random

import pytest

from snugllm import BadInputError, SamplingParams
from snugllm.checkpoint.source import find_model
from snugllm.spec.options import Options
from snugllm.text.dialects.syntaxes import DSML_V4
from snugllm.text.frontend import Frontend
from snugllm.text.tools import ToolUse
from tests.checkpoint.gguf.test_tokenisers import save_vocabulary
from tests.support.elements import V4_CALL, V32_END, dsml, save_v4
from tests.support.gguf_files import add_tokeniser
from tests.support.tokenisers import VOCAB, frontend_of
from tests.support.tools import TOOLS
from tests.text.test_built_in_formats import BEGIN, ROUND, needs_ports, random_conversation, text_of, through_port
from tests.text.test_chat import HELLO, USE, render

RELEASE = "dsv4_reasoning_effort_profile"
ABSOLUTE = "Reasoning Effort: Absolute maximum"
BEYOND = "Reasoning Effort: Beyond maximum"
ASKED = "<｜User｜>Two to Oslo.<｜Assistant｜>"
CALLED = f"Wait.\n\n{V4_CALL}{V32_END}<｜User｜><tool_result>Noon</tool_result>"


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    encoders = {"preview": ABSOLUTE, "official": ABSOLUTE + BEYOND}
    return {name: frontend_of(save_v4(tmp_path_factory.mktemp(name), code)) for name, code in encoders.items()}


@pytest.fixture(scope="module")
def v4(releases):
    return releases["preview"]


@needs_ports
@pytest.mark.parametrize(("release", "port"), [("preview", "V4"), ("official", "V4-Flash-0731")])
def test_prompts_equal_those_of_the_port(releases, release, port):
    """Unlike DeepSeek's code, the port also keeps the reasoning of a chat that has results and no tools."""
    rng = random.Random(0)
    for _ in range(200):
        messages = random_conversation(rng)
        tools = TOOLS if any(each["role"] == "tool" for each in messages) else rng.choice([None, TOOLS])
        variables = {
            "thinking": rng.choice([False, True]),
            "reasoning_effort": rng.choice(["low", "high", "max"]),
            "drop_thinking": rng.choice([False, True]),
        }
        theirs = through_port(f"deepseek-ai-DeepSeek-{port}", messages, tools, **variables)
        assert text_of(releases[release], messages, ToolUse.parse(tools), variables=variables) == theirs


def test_earlier_reasoning_is_shown_only_with_tools_or_on_request(v4):
    dropped = f"{BEGIN}{ASKED}</think>{CALLED}<｜Assistant｜>"
    kept = f"{ASKED}<think>Hm.</think>{CALLED}<｜Assistant｜><think>"
    assert text_of(v4, ROUND) == dropped + "<think>"
    assert text_of(v4, ROUND, variables={"drop_thinking": False}) == BEGIN + kept
    with_tools = text_of(v4, ROUND, USE)
    assert with_tools.startswith(f"{BEGIN}\n\n## Tools\n\n")
    assert '### Available Tool Schemas\n\n{"name": "find_train", "description": "Does find_train.", ' in with_tools
    assert with_tools.endswith("to invoke tool calls.\n" + kept)
    assert text_of(v4, ROUND, USE, thinking=False).endswith(dropped.removeprefix(BEGIN) + "</think>")


def test_all_between_two_turns_is_one_message_of_the_users(v4):
    parts = [{"type": "text", "text": text} for text in "AB"]
    later = [{"role": "developer", "content": "Hurry."}, {"role": "user", "content": parts}]
    system = [{"role": "system", "content": text} for text in "ST"]
    assert text_of(v4, [*system, *ROUND, *later], thinking=False) == (
        f"{BEGIN}S\n\nT{ASKED}</think>{CALLED}\n\nHurry.\n\nA\n\nB<｜Assistant｜></think>"
    )
    assert text_of(v4, ROUND[2:], add_generation_prompt=False) == f"{BEGIN}<｜User｜><tool_result>Noon</tool_result>"


def test_a_last_answer_may_be_continued(v4):
    begun = [ROUND[0], {"role": "assistant", "content": "Hm.</think>At"}]
    assert text_of(v4, begun, continue_final_message=True) == f"{BEGIN}{ASKED}<think>Hm.</think>At"


@pytest.mark.parametrize(
    ("release", "effort", "opening"),
    [
        ("preview", None, "<｜User｜>"),
        ("preview", "low", "<｜User｜>"),
        ("preview", "max", ABSOLUTE),
        ("official", None, ABSOLUTE),
        ("official", "minimal", "<｜User｜>"),
        ("official", "medium", ABSOLUTE),
        ("official", "xhigh", BEYOND),
    ],
)
def test_each_release_states_the_nearest_of_its_own_efforts(releases, release, effort, opening):
    assert text_of(releases[release], HELLO, variables={"reasoning_effort": effort}).startswith(BEGIN + opening)


@pytest.mark.parametrize(
    "variables", [{"enable_thinking": False, "reasoning_effort": "max"}, {"reasoning_effort": "none"}]
)
def test_no_effort_is_stated_without_thinking(releases, variables):
    assert text_of(releases["official"], ROUND[:1], variables=variables) == f"{BEGIN}{ASKED}</think>"


def test_the_operator_may_name_the_release_and_the_parsers(releases, tmp_path):
    save_v4(tmp_path)
    assert render(frontend_of(tmp_path), HELLO, USE) == render(releases["preview"], HELLO, USE)
    parsers = {"tool_call_parser": "deepseek_v4", "reasoning_parser": "deepseek-v4"}
    named = frontend_of(tmp_path, hf_overrides={RELEASE: "official"}, **parsers)
    assert render(named, HELLO, USE) == render(releases["official"], HELLO, USE)
    with pytest.raises(BadInputError, match="must be preview or official"):
        frontend_of(tmp_path, hf_overrides={RELEASE: "new"})
    with pytest.raises(BadInputError, match="Choose low, high, max"):
        text_of(named, HELLO, variables={"reasoning_effort": "great"})


@pytest.mark.parametrize(("release", "effort"), [("preview", ABSOLUTE), ("official", BEYOND)])
def test_the_port_in_a_gguf_file_only_shows_the_release(releases, tmp_path, release, effort):
    def add(writer):
        add_tokeniser(writer, save_v4(tmp_path), "joyai-llm")
        writer.add_chat_template(effort + dsml("{{ messages[-1].content }}[tool_calls]"))

    options = Options(hf_overrides={"model_type": "deepseek_v4"})
    frontend = Frontend(find_model(save_vocabulary(tmp_path, add)), options, 100_000, VOCAB)
    text, form = render(frontend, ROUND, USE)
    assert (text, form) == render(releases[release], ROUND, USE)
    assert (form.reasoning, form.syntax) == ("open", DSML_V4)
    assert frontend.start("a", SamplingParams())[0].job.stop_token_ids >= set(frontend.encode(V32_END))
