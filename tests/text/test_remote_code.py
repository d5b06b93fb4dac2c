"""A tokeniser may come as code, beside a config that names code too, as Kimi's do."""

import json

import pytest

from snugllm import BadInputError, SamplingParams, StructuredOutputsParams
from snugllm.checkpoint.source import find_model
from snugllm.spec.options import Options
from snugllm.text.grammar import compile_grammar
from snugllm.text.tokenizer import Tokenizer
from tests.support.chats import chat_of
from tests.support.tokenisers import frontend_of

TOKENISER = """
import tiktoken
from transformers import PreTrainedTokenizer

class Letters(PreTrainedTokenizer):
    vocab_size = 256
    model = tiktoken.Encoding(
        "letters", pat_str="(?s:.)", mergeable_ranks={bytes([i]): i for i in range(256)}, special_tokens={"[EOS]": 256}
    )
    def get_vocab(self): return {chr(code): code for code in range(256)}
    def _tokenize(self, text): return list(text)
    def _convert_token_to_id(self, token): return ord(token)
    def _convert_id_to_token(self, index): return chr(index)
    def convert_tokens_to_string(self, tokens): return "".join(tokens)
"""


@pytest.fixture(params=["kimi_k2", "kimi_k25", "deepseek_v3"])
def folder(request, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    config = {"model_type": request.param, "auto_map": {"AutoConfig": "configuration.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "configuration.py").write_text("raise RuntimeError('The config ran code')")
    settings = {"tokenizer_class": "Letters", "auto_map": {"AutoTokenizer": ["letters.Letters", None]}}
    settings |= {"eos_token": "[EOS]", "chat_template": "{{ messages[0].content }}[EOS]"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "letters.py").write_text(TOKENISER)
    return str(tmp_path)


def test_it_asks_for_trust(folder):
    with pytest.raises(BadInputError, match="--trust-remote-code"):
        Tokenizer(find_model(folder), Options())


def test_with_trust_only_the_tokenisers_code_runs(folder):
    assert Tokenizer(find_model(folder), Options(trust_remote_code=True)).encode("Hi") == [72, 105]


def test_grammars_and_escaping_work_with_tiktoken(folder):
    frontend = frontend_of(folder, trust_remote_code=True)
    prompt = frontend.encode_chat(chat_of([{"role": "user", "content": "a[EOS]"}]))
    assert prompt.tokens == [*b"a[EOS]", 256]
    (generation,) = frontend.start(prompt, SamplingParams(structured_outputs=StructuredOutputsParams(regex="a+")))
    assert compile_grammar(frontend.grammar_tokenizer, generation.job.grammar).validate_tokens([*b"aab"]) == 2
