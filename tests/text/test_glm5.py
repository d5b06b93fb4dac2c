"""Chats with the templates that GLM-5 to 5.3 and 5.3-Flash publish."""

import random

import pytest
from transformers import AutoTokenizer

from snugllm import SamplingParams
from snugllm.text.dialects.syntaxes import TOOL_SYNTAXES
from tests.support.chats import chat_of
from tests.support.templates import save_published
from tests.support.tokenisers import END, frontend_of
from tests.support.tools import TOOLS
from tests.text.test_chat import HELLO, USE, render
from tests.text.test_published_dialects import assert_cost_follows_length, rounds

pytestmark = pytest.mark.hub

NAMES = ["glm5", "glm5_1", "glm5_2", "glm5_3", "glm5_3_v2", "glm5_3_flash", "glm5_3_flash_v2", "glm5_3_flash_v3"]
each_template = pytest.mark.parametrize("name", NAMES)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: save_published(tmp_path_factory.mktemp(name), name) for name in NAMES}


@pytest.fixture(scope="module")
def frontends(folders):
    return {name: frontend_of(folder) for name, folder in folders.items()}


@each_template
def test_the_template_chooses_the_syntaxes_and_the_vocabulary_the_ends(frontends, name):
    frontend = frontends[name]
    forms = [render(frontend, HELLO, USE, thinking=thinking)[1] for thinking in (None, False)]
    assert [form.reasoning for form in forms] == ["open", "open" if name.startswith("glm5_3") else "closed"]
    assert forms[0].syntax is TOOL_SYNTAXES["glm47"]
    ends = frontend.start("a", SamplingParams())[0].job.stop_token_ids
    assert ends == set(frontend.encode(f"{END}<|user|><|observation|>"))


@each_template
def test_prompts_are_those_of_transformers(folders, frontends, name):
    """Results come in any order to the templates that sort them."""
    theirs = AutoTokenizer.from_pretrained(folders[name])
    rng = random.Random(0)
    for _ in range(8):
        messages = list(HELLO)
        for _ in range(5):
            turn, *results = rounds(1, calls=rng.randint(1, 3))
            turn = {key: turn[key] for key in ("role", "content", "tool_calls")}
            results = [result | {"content": result["tool_call_id"]} for result in results]
            if name.startswith("glm5_3"):
                rng.shuffle(results)
            messages += [turn | rng.choice([{}, {"reasoning_content": "Hm."}]), *results, *HELLO * rng.randint(0, 1)]
        variables = rng.choice([{}, {"clear_thinking": False}, {"clear_thinking": True}])
        expected = theirs.apply_chat_template(messages, TOOLS, add_generation_prompt=True, **variables)["input_ids"]
        assert frontends[name].encode_chat(chat_of(messages, USE, variables=variables)).tokens == expected


@pytest.mark.parametrize(
    ("name", "settings", "stated"),
    [
        ("glm5_2", {"variables": {"reasoning_effort": "low"}}, "High"),
        ("glm5_2", {"variables": {"reasoning_effort": "xhigh"}}, "Max"),
        ("glm5_3", {}, "Max"),
        ("glm5_3", {"variables": {"reasoning_effort": "minimal"}}, "Low"),
        ("glm5_3", {"variables": {"reasoning_effort": "medium"}}, "High"),
        ("glm5_3", {"thinking": False}, "Low"),
        ("glm5_3_flash", {"thinking": False}, "Low"),
    ],
)
def test_an_effort_that_the_template_would_take_for_max_gets_the_nearest(frontends, name, settings, stated):
    assert f"Reasoning Effort: {stated}<" in render(frontends[name], HELLO, **settings)[0]


@each_template
def test_a_conversation_costs_no_more_than_its_length(frontends, name):
    assert_cost_follows_length(frontends[name], 20)
