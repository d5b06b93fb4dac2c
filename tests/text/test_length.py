"""A text that is far too long is refused cheaply, and one that fits is tokenised as ever."""

import random

import pytest
from tokenizers import Regex, decoders, models, pre_tokenizers, trainers
from tokenizers import Tokenizer as RawTokenizer
from transformers import PreTrainedTokenizerFast

from snugllm import BadInputError
from snugllm.checkpoint.config import Config
from snugllm.checkpoint.source import find_model
from snugllm.spec.options import Options
from snugllm.text.chat import encode_chat
from snugllm.text.conversation import Chat
from snugllm.text.dialects.dialect import choose_dialect
from snugllm.text.items import PromptItem
from snugllm.text.tokenising.escaping import BREAK, Escaper
from snugllm.text.tokenizer import Tokenizer
from tests.support.tokenisers import END, TEMPLATE

CONFIG = Config({}, "config.json")
UNITS = {"word": "a", "spaces": " ", "cjk": "漢字", "control": END, "prose": "the answer is ", "digits": "100"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Its tokeniser has long tokens, and groups digits in threes, so that a careless cut changes the count."""
    raw = RawTokenizer(models.BPE())
    words = pre_tokenizers.Split(Regex(r"\p{N}{1,3}| ?\p{L}+|\s+"), "isolated")
    letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    raw.pre_tokenizer = pre_tokenizers.Sequence([words, letters])
    raw.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(initial_alphabet=letters.alphabet(), show_progress=False)
    raw.train_from_iterator([" " * 128, "a" * 16, "100", UNITS["prose"]], trainer)
    raw.add_special_tokens(["<|start|>", END])
    folder = tmp_path_factory.mktemp("tokeniser")
    PreTrainedTokenizerFast(tokenizer_object=raw, eos_token=END, chat_template=TEMPLATE).save_pretrained(folder)
    return find_model(str(folder))


@pytest.fixture(scope="module")
def tokenizer(source):
    return Tokenizer(source, Options())


@pytest.fixture(scope="module")
def dialect(source, tokenizer):
    return choose_dialect(Options(), tokenizer, source, CONFIG)


def question(text):
    return Chat([PromptItem("user", [text])])


@pytest.mark.parametrize("unit", UNITS.values(), ids=UNITS)
def test_a_text_of_4_mb_is_refused_after_a_small_part_of_it(tokenizer, dialect, unit, monkeypatch):
    text = unit * (4_000_000 // len(unit.encode()))
    lengths = []
    encode = tokenizer._encode

    def measured(piece, **settings):
        lengths.append(len(piece))
        return encode(piece, **settings)

    monkeypatch.setattr(tokenizer, "_encode", measured)
    with pytest.raises(BadInputError, match="maximum context length is 500 tokens"):
        tokenizer.encode(text, most=500)
    with pytest.raises(BadInputError, match="maximum context length is 500 tokens"):
        encode_chat(question(text), dialect, most=500)
    assert max(lengths) < 20_000
    assert sum(lengths) < 400_000


@pytest.mark.parametrize("unit", UNITS.values(), ids=UNITS)
def test_a_text_that_just_fits_has_the_tokens_that_it_has_without_a_limit(tokenizer, dialect, unit):
    text = "xy" + unit * (50_000 // len(unit))
    tokens = tokenizer.encode(text)
    assert tokenizer.encode(text, most=len(tokens)) == tokens
    tokens = encode_chat(question(text), dialect).tokens
    assert encode_chat(question(text), dialect, most=len(tokens)).tokens == tokens


def test_a_long_text_is_escaped_like_a_short_one():
    text = "".join(random.Random(0).choices(["<a>", "<<a>>", "<", "a", "<long|one>"], k=100_000))
    expected = text.replace("<a>", f"<{BREAK}a>").replace("<long|one>", f"<{BREAK}long|one>")
    assert Escaper(["<a>", "<long|one>"])(text) == expected
