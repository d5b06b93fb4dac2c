from functools import cache, partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer as RawTokenizer
from tokenizers import decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from snugllm.checkpoint.source import find_model
from snugllm.spec.options import Options
from snugllm.text.parsing.stops import StopFilter
from snugllm.text.tokenising.detokenizer import Detokenizer
from snugllm.text.tokenizer import Tokenizer
from tests.support.checkpoints import SMOLLM2
from tests.support.tokenisers import frontend_of

TEXT = st.text("ab é日本🙂\n", max_size=20)
seeded = settings(deadline=None, derandomize=True, max_examples=300)


@cache
def byte_level():
    tokenizer = Tokenizer(find_model(SMOLLM2), Options())
    return tokenizer.encode, partial(tokenizer.decode, hidden=tokenizer.special_ids), 2


def raw_sentencepiece():
    """Build one as Llama 2's is built: it drops a leading space, and spells unknown characters in bytes."""
    vocabulary = ["<s>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    raw = RawTokenizer(models.BPE({token: i for i, token in enumerate(vocabulary)}, [("▁", "a")], byte_fallback=True))
    raw.add_special_tokens(["<s>"])
    raw.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    raw.decoder = decoders.Sequence(steps)
    return raw


@cache
def sentencepiece():
    raw = raw_sentencepiece()
    return lambda text: raw.encode(text).ids, raw.decode, 0


def test_a_token_alone_keeps_the_space_that_it_begins_with(tmp_path):
    PreTrainedTokenizerFast(tokenizer_object=raw_sentencepiece(), eos_token="<s>").save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    frontend = frontend_of(tmp_path)
    assert frontend.token_texts(frontend.encode("ab a b")) == [" a", "b", " a", " ", "b"]


@pytest.mark.parametrize("kind", [pytest.param(byte_level, marks=pytest.mark.hub), sentencepiece])
@seeded
@given(prompt=TEXT, first=TEXT, second=TEXT)
def test_pieces_are_whole_characters_and_join_to_the_text(kind, prompt, first, second):
    encode, decode, special = kind()
    prompt = encode("a" + prompt)
    answer = [*encode(first), special, *encode(second)]
    detokenizer = Detokenizer(decode, prompt)
    pieces = [detokenizer.push(token) for token in answer]
    assert "".join(pieces) == decode(prompt + answer)[len(decode(prompt)) :]
    assert detokenizer.flush() == ""


@pytest.mark.hub
@seeded
@given(tokens=st.lists(st.integers(0, 400), max_size=30))
def test_broken_bytes_read_as_they_do_whole(tokens):
    encode, decode, _ = byte_level()
    detokenizer = Detokenizer(decode, encode("a"))
    assert "".join(map(detokenizer.push, tokens)) + detokenizer.flush() == decode(tokens)


@pytest.mark.parametrize("run", [[b"\xff"], [b"\x97\xa5\xe6"], [b"\xf0", b"\x9f", b"\x99"]])
def test_an_endless_run_of_unfinished_characters_takes_linear_time(run):
    spellings = [b"\xe6", *run]
    decoded = []

    def decode(tokens):
        decoded.append(len(tokens))
        return b"".join(spellings[token] for token in tokens).decode(errors="replace")

    tokens = [0, *list(range(1, len(spellings))) * 100]
    detokenizer = Detokenizer(decode, [])
    text = "".join(map(detokenizer.push, tokens)) + detokenizer.flush()
    assert max(decoded) < 30
    assert text == decode(tokens)


@seeded
@given(
    pieces=st.lists(st.text("abc", max_size=4), max_size=8),
    stops=st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
)
def test_text_ends_before_the_first_stop_however_it_is_cut(pieces, stops):
    text = expected = "".join(pieces)
    for end in reversed(range(len(text) + 1)):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(lengths)]
    stop_filter = StopFilter(stops)
    shown = ""
    for piece in pieces:
        shown += stop_filter.push(piece)
        if stop_filter.found:
            break
    assert shown + stop_filter.flush() == expected
    assert bool(stop_filter.found) == (expected != text)


def test_only_what_could_become_a_stop_is_held_back():
    stop_filter = StopFilter(["END"])
    assert [stop_filter.push(piece) for piece in ("the E", "N", "GINE", "ND.")] == ["the ", "", "ENGIN", ""]
