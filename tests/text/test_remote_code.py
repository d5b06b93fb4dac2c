"""A tokeniser that comes as code, beside a config that names code too, as Kimi's do."""

import json

import pytest

from snugllm import BadInputError
from snugllm.spec.options import Options
from snugllm.text.tokenizer import Tokenizer

TOKENISER = """
from transformers import PreTrainedTokenizer

class Letters(PreTrainedTokenizer):
    vocab_size = 128
    def get_vocab(self): return {chr(code): code for code in range(128)}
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
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "letters.py").write_text(TOKENISER)
    return str(tmp_path)


def test_it_asks_for_trust(folder):
    with pytest.raises(BadInputError, match="--trust-remote-code"):
        Tokenizer(folder, Options())


def test_with_trust_only_the_tokenisers_code_runs(folder):
    assert Tokenizer(folder, Options(trust_remote_code=True)).encode("Hi") == [72, 105]
