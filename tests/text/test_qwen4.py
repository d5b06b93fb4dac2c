"""The tokenisers of Qwen3.8-Flash-Next and Qwen4. No template of Qwen4's is public, so one stands in for it."""

import json

import pytest
from transformers import Qwen3_5Tokenizer

from snugllm import SamplingParams
from snugllm.checkpoint.source import find_model
from snugllm.spec.options import Options
from snugllm.text.dialects.syntaxes import TOOL_SYNTAXES
from snugllm.text.tokenizer import Tokenizer
from tests.checkpoint.gguf.test_tokenisers import texts, unsplit_merges
from tests.support.hub import MODEL, running_hub
from tests.support.templates import QWEN_TOKENS
from tests.support.tokenisers import END, frontend_of, save_tokeniser
from tests.text.test_chat import HELLO, USE, render

TEMPLATE = """
{%- set effort = reasoning_effort | default('off' if enable_thinking is false else 'high') %}
{%- if effort not in (['off'] if enable_thinking is false else ['low', 'high', 'xhigh']) %}
    {{- raise_exception('No such effort') }}
{%- endif %}Effort: {{ effort }}.
{%- if tools %}{{ tools | tojson }}<tool_call><function=NAME>{% endif %}
{%- for message in messages %}<|im_start|>{{ message.content }}<|im_end|>{% endfor %}
{{- '<think></think>' if effort == 'off' else '<think>' }}"""


def save_qwen4(folder):
    """The model's own tokeniser is code, and a folder has another that is data."""
    save_tokeniser(folder / "tokenizer-compat", TEMPLATE, QWEN_TOKENS)
    (folder / "tokenizer-compat" / "config.json").unlink()
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen4_moe"}))
    settings = {"auto_map": {"AutoTokenizer": ["tokenization_qwen4.Qwen4Tokenizer", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "tokenization_qwen4.py").write_text("raise RuntimeError('The code ran')")
    return folder


@pytest.fixture(scope="module")
def qwen4(tmp_path_factory):
    return frontend_of(save_qwen4(tmp_path_factory.mktemp("qwen4")), trust_remote_code=True)


def test_qwen4_is_served_by_its_portable_tokeniser_and_template(qwen4):
    text, form = render(qwen4, HELLO, USE)
    assert text.startswith("Effort: high.")
    assert (form.reasoning, form.syntax) == ("open", TOOL_SYNTAXES["qwen3_coder"])
    assert qwen4.start("a", SamplingParams())[0].job.stop_token_ids == set(qwen4.encode(f"{END}<|im_end|>"))


@pytest.mark.parametrize(("asked", "stated"), [("none", "off"), ("medium", "high"), ("max", "xhigh")])
def test_an_effort_becomes_one_that_the_template_takes(qwen4, asked, stated):
    text, _ = render(qwen4, HELLO, thinking=asked != "none", variables={"reasoning_effort": asked})
    assert text.startswith(f"Effort: {stated}.")


def test_the_portable_files_come_from_the_hub_and_the_parsers_have_qwen4s_name(qwen4, tmp_path, monkeypatch):
    with running_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.commit(save_qwen4(tmp_path / "model"))
        frontend = frontend_of(MODEL, tool_call_parser="qwen4", reasoning_parser="qwen4")
    assert render(frontend, HELLO, USE) == render(qwen4, HELLO, USE)


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "qwen4_exp", "qwen4_exp_text", "qwen4_moe", "qwen4_moe_text"])
def test_text_is_split_as_for_qwen3_5_though_the_settings_name_qwen2s_class(tmp_path, model_type):
    theirs = Qwen3_5Tokenizer(*unsplit_merges())
    theirs.save_pretrained(tmp_path)
    path = tmp_path / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tokenizer_class": "Qwen2Tokenizer"}))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    ours = Tokenizer(find_model(str(tmp_path)), Options())
    for text in texts("\N{COMBINING ACUTE ACCENT}"):
        assert ours.encode(text) == theirs.encode(text)
