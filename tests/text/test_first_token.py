"""A raw prompt gets the tokens around it that tokenizer_config.json and the tokeniser's post-processor ask for."""

import json

import pytest
from tokenizers import Tokenizer, processors

from tests.support.chats import chat_of
from tests.support.tokenisers import END, frontend_of, save_tokeniser

START = "<|start|>"


def frontend_with(folder, processed, **settings):
    """`processed` is what the post-processor makes of a text, $A."""
    save_tokeniser(folder, "{{ bos_token }}{{ messages[0].content }}")
    raw = Tokenizer.from_file(str(folder / "tokenizer.json"))
    special = [(token, raw.token_to_id(token)) for token in (START, END)]
    raw.post_processor = processors.TemplateProcessing(processed, special_tokens=special)
    raw.save(str(folder / "tokenizer.json"))
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"bos_token": START} | settings))
    return frontend_of(folder)


@pytest.mark.parametrize(
    ("processed", "settings", "expected"),
    [
        ("$A", {"add_bos_token": True}, f"{START}Hi"),  # as DeepSeek's
        (f"{START} $A", {"add_bos_token": True}, f"{START}Hi"),
        (f"{START} $A", {}, f"{START}Hi"),
        (f"{START} $A", {"add_bos_token": False}, "Hi"),
        ("$A", {}, "Hi"),
        ("$A", {"add_bos_token": True, "bos_token": None}, "Hi"),
        ("$A", {"add_eos_token": True}, "Hi"),
        (f"$A {END}", {"add_eos_token": False}, "Hi"),
    ],
)
def test_a_raw_prompt_gets_its_first_token_once(tmp_path, processed, settings, expected):
    frontend = frontend_with(tmp_path, processed, **settings)
    assert frontend.decode(frontend.encode("Hi")) == expected
    assert frontend.decode(frontend.encode(f"{START}Hi")) == f"{START}Hi"
    assert frontend.decode(frontend.encode("Hi", add_special_tokens=False)) == "Hi"


def test_a_chat_has_only_the_first_token_that_its_template_writes(tmp_path):
    frontend = frontend_with(tmp_path, "$A", add_bos_token=True)
    assert frontend.decode(frontend.encode_chat(chat_of([{"role": "user", "content": "Hi"}])).tokens) == f"{START}Hi"
