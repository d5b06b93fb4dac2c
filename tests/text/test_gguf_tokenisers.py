"""The tokenisers and end tokens that GGUF files of Qwen3.5, Gemma 4 and gpt-oss hold."""

import json

import pytest
from gguf import TokenType
from tokenizers import Tokenizer as RustTokenizer
from tokenizers import models, trainers
from transformers import GemmaTokenizer, Qwen3_5Tokenizer

from snugllm import SamplingParams
from tests.checkpoint.gguf.test_tokenisers import assert_same_tokens, save_vocabulary, texts, unsplit_merges
from tests.support.gguf_files import add_tokeniser
from tests.support.templates import GEMMA_TOKENS, HARMONY_TOKENS, QWEN_TOKENS
from tests.support.tokenisers import END, frontend_of, save_tokeniser


def test_qwen_keeps_a_letter_and_its_marks_together(tmp_path):
    mark = "\N{COMBINING ACUTE ACCENT}"  # With most letters before it, it cannot be composed.
    theirs = Qwen3_5Tokenizer(*unsplit_merges())
    theirs.save_pretrained(tmp_path)
    file = save_vocabulary(tmp_path, lambda writer: add_tokeniser(writer, tmp_path, "qwen35"))
    assert_same_tokens(file, theirs.backend_tokenizer, ["<|endoftext|>", mark])


def test_gemma_merges_characters_by_its_list_and_spells_the_rest_in_bytes(tmp_path):
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
    spelled = [f"<0x{byte:02X}>" for byte in range(256)]
    raw = RustTokenizer(models.BPE())
    corpus = [text.replace(" ", "▁").replace("🦙", "") for text in texts()]
    raw.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=400, show_progress=False))
    merges = [tuple(merge) for merge in json.loads(raw.to_str())["model"]["merges"]]
    tokens = [*special, *spelled, *sorted(raw.get_vocab())]

    def add(writer):
        writer.add_tokenizer_model("gemma4")
        writer.add_token_list(tokens)
        kinds = [TokenType.CONTROL] * len(special) + [TokenType.BYTE] * len(spelled)
        writer.add_token_types(kinds + [TokenType.NORMAL] * raw.get_vocab_size())
        writer.add_token_merges([" ".join(merge) for merge in merges])
        writer.add_bos_token_id(special.index("<bos>"))

    theirs = GemmaTokenizer({text: token for token, text in enumerate(tokens)}, merges, add_bos_token=True)
    assert_same_tokens(save_vocabulary(tmp_path, add), theirs.backend_tokenizer, ["<eos>"])


@pytest.mark.parametrize(
    ("markers", "ends"),
    [
        (HARMONY_TOKENS, "<|return|><|call|>"),
        (GEMMA_TOKENS, f"{END}<turn|><|tool_response>"),
        (QWEN_TOKENS, f"{END}<|im_end|>"),
    ],
    ids=["gpt-oss", "Gemma", "Qwen"],
)
def test_a_turn_ends_at_its_own_tokens_though_the_file_names_another(tmp_path, markers, ends):
    save_tokeniser(tmp_path, markers=markers)
    frontend = frontend_of(save_vocabulary(tmp_path, lambda writer: add_tokeniser(writer, tmp_path, "gpt-4o")))
    assert frontend.start("a", SamplingParams())[0].job.stop_token_ids == set(frontend.encode(ends))
