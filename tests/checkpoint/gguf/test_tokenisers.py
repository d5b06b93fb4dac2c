"""A tokeniser that is made of a GGUF file is compared with the one that the file was made from."""

import json
import random

import gguf
import numpy as np
import pytest
from gguf import TokenType
from tokenizers import Regex, models, pre_tokenizers, trainers
from tokenizers import Tokenizer as RustTokenizer
from transformers import GPT2Tokenizer, LlamaTokenizer, Qwen2Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from snugllm import BadInputError, SamplingParams
from snugllm.checkpoint.source import find_model
from snugllm.spec.options import Options
from snugllm.text.tokenising.splitting import SPLITTINGS
from snugllm.text.tokenizer import Tokenizer
from snugllm.text.tools import ToolUse
from tests.support.chats import chat_of
from tests.support.checkpoints import GRANITE, SMOLLM2
from tests.support.gguf_files import add_tokeniser, finish, save_gguf
from tests.support.tokenisers import END, VOCAB, frontend_of
from tests.support.tools import tool
from tests.text import test_kimi as kimi

PIECES = [*"aAsé1٣ \t\n.'/漢か🦙", "e\N{COMBINING ACUTE ACCENT}", "'LL", "  ", "\r\n", "2345", "Hello", "the"]
QUESTION = [{"role": "user", "content": f"Say {END} <think> 12"}]


def texts(*special, count=200):
    draw = random.Random(0)
    return ["".join(draw.choices([*PIECES, *special], k=20)) for _ in range(count)]


def save_vocabulary(path, add):
    """Save the least file that is a model, with the tokeniser that `add` gives its writer."""
    writer = gguf.GGUFWriter(path / "model.gguf", "llama")
    for size in ("block_count", "context_length", "embedding_length", "head_count", "layer_norm_rms_eps"):
        getattr(writer, f"add_{size}")(1)
    add(writer)
    rows = len(writer.kv_data[0][gguf.Keys.Tokenizer.LIST].value)
    writer.add_tensor("token_embd.weight", np.zeros((rows, 1), np.float32))
    return str(finish(writer))


def assert_same_tokens(file, theirs, special=()):
    ours = Tokenizer(find_model(file), Options())
    for text in texts(*special):
        tokens = theirs.encode(text).ids
        assert ours.encode(text) == tokens
        assert ours.decode(tokens) == theirs.decode(tokens, skip_special_tokens=False)


def unsplit_merges():
    """Return a vocabulary and merges that were learned on whole texts, so that tokens show where a text is split."""
    raw = RustTokenizer(models.BPE())
    raw.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    raw.train_from_iterator(
        texts(), trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    )
    return raw.get_vocab(), [tuple(merge) for merge in json.loads(raw.to_str())["model"]["merges"]]


@pytest.mark.parametrize(("splitting", "kind"), [("gpt-2", GPT2Tokenizer), ("qwen2", Qwen2Tokenizer)])
def test_text_is_split_as_transformers_splits_it(tmp_path, splitting, kind):
    theirs = kind(*unsplit_merges())
    theirs.save_pretrained(tmp_path)
    file = save_vocabulary(tmp_path, lambda writer: add_tokeniser(writer, tmp_path, splitting))
    assert_same_tokens(file, theirs.backend_tokenizer, ["<|endoftext|>"])


@pytest.mark.parametrize(
    ("splitting", "pieces"),
    [
        ("smollm", "getURL|'s|  |1|2|3|4|!/|\n|漢か"),
        ("llama-bpe", "getURL|'s| | |123|4|!/\n|漢か"),
        ("tekken", "get|URL|'s| | |1|2|3|4|!/\n|漢か"),
        ("minimax-m2", "get|URL's| | |123|4|!/\n|漢か"),
        ("deepseek-llm", "getURL|'|s|  |1|2|3|4|!/|\n|漢か"),
        ("deepseek-v3", "getURL|'s|  |123|4|!/\n|漢か"),
        ("joyai-llm", "getURL|'s|  |123|4|!/\n|漢か"),
    ],
)
def test_each_way_of_splitting_cuts_where_it_should(splitting, pieces):
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLITTINGS[splitting].patterns]
    found = pre_tokenizers.Sequence(cuts).pre_tokenize_str(pieces.replace("|", ""))
    assert "|".join(piece for piece, _ in found) == pieces


@pytest.mark.hub
@pytest.mark.parametrize(("model", "splitting"), [(SMOLLM2, "smollm"), (GRANITE, "refact")])
def test_a_real_tokeniser_gives_the_same_tokens(tmp_path, model, splitting):
    source = find_model(model)
    Tokenizer(source, Options())  # It fetches the files.
    file = save_vocabulary(tmp_path, lambda writer: add_tokeniser(writer, source.file("config.json").parent, splitting))
    theirs = RustTokenizer.from_file(str(source.file("tokenizer.json")))
    assert_same_tokens(file, theirs, [token.content for token in theirs.get_added_tokens_decoder().values()])


@pytest.mark.parametrize("has_scores", [True, False])
def test_sentencepiece_merges_by_scores_and_spells_the_rest_in_bytes(tmp_path, has_scores):
    special = ["<unk>", "<s>", "</s>"]
    spelled = [f"<0x{byte:02X}>" for byte in range(256)]
    merges = [("s", "a"), ("a", "s"), ("▁", "a"), ("▁", "▁"), ("A", "sa"), ("h", "e"), ("t", "he")]
    merged = ["".join(merge) for merge in merges]
    pieces = [*(merged[::-1] if has_scores else merged), *"▁aAsthe"]
    tokens = [*special, *spelled, *pieces]

    def add(writer):
        writer.add_tokenizer_model("llama")
        writer.add_token_list(tokens)
        writer.add_token_types([2, 3, 3] + [TokenType.BYTE.value] * 256 + [1] * len(pieces))
        writer.add_token_scores(
            [-float(merged.index(each)) if has_scores and each in merged else -99.0 for each in tokens]
        )
        writer.add_unk_token_id(0)
        writer.add_bos_token_id(1)
        writer.add_eos_token_id(2)

    theirs = LlamaTokenizer({text: token for token, text in enumerate(tokens)}, merges, add_bos_token=True, legacy=True)
    assert_same_tokens(save_vocabulary(tmp_path, add), theirs.backend_tokenizer, ["</s>"])


def test_kimi_has_its_own_tokeniser_and_its_way_with_tools(tmp_path):
    def add(writer):
        letters = bytes_to_unicode()
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("kimi-k2")
        writer.add_token_list(["".join(map(letters.get, token)) for token in kimi.RANKS] + kimi.NAMED)
        writer.add_token_types([TokenType.NORMAL] * len(kimi.RANKS) + [TokenType.CONTROL] * len(kimi.NAMED))
        writer.add_eos_token_id(kimi.SPECIAL["<|im_end|>"])
        writer.add_chat_template(kimi.K25)

    ours = Tokenizer(find_model(save_vocabulary(tmp_path, add)), Options())
    for text in texts(*kimi.NAMED):
        assert ours.encode(text) == kimi.REFERENCE.encode(text, allowed_special="all")
    assert "namespace functions" in ours.template.render(QUESTION, [tool("find", ["to"], to={"type": "string"})])


def test_chats_tools_and_grammars_are_as_with_the_original(original, converted):
    chat = chat_of(QUESTION, tools=ToolUse.parse([tool("find", ["to"], to={"type": "string"})], "required"))
    jobs = []
    for frontend in (frontend_of(original), frontend_of(converted)):
        (generation,) = frontend.start(frontend.encode_chat(chat), SamplingParams(seed=0))
        jobs.append(generation.job)
        assert frontend.decode([VOCAB - 1]) == ""
    assert jobs[0] == jobs[1]
    assert jobs[1].grammar


def edited(original, tmp_path, edit):
    return frontend_of(save_gguf(original, tmp_path / "model.gguf", edit=lambda writer, _: edit(writer)))


def test_end_tokens_and_sampling_come_from_the_file(original, tmp_path):
    def edit(writer):
        tokens = writer.kv_data[0][gguf.Keys.Tokenizer.LIST].value
        types = writer.kv_data[0][gguf.Keys.Tokenizer.TOKEN_TYPE].value
        tokens[-3:] = ["</s>", "<|im_end|>", "<|user|>"]
        types[-3:] = [TokenType.NORMAL, TokenType.CONTROL, TokenType.CONTROL]
        writer.add_eot_token_id(VOCAB - 1)
        writer.add_sampling_temp(0.6)
        writer.add_sampling_top_k(20)

    frontend = edited(original, tmp_path, edit)
    job = frontend.start("a", SamplingParams())[0].job
    assert job.stop_token_ids == {*frontend.encode(END), VOCAB - 2, VOCAB - 1}
    assert (job.sampling.temperature, job.sampling.top_k) == (0.6, 20)


@pytest.mark.parametrize(
    ("splitting", "stated", "is_added"),
    [("gpt-2", None, False), ("gpt-2", True, True), ("llama-bpe", None, True), ("llama-bpe", False, False)],
)
def test_a_prompt_opens_as_the_file_says_or_else_as_its_family_does(original, tmp_path, splitting, stated, is_added):
    (start,) = frontend_of(original).encode("<|start|>")

    def edit(writer):
        writer.add_tokenizer_pre(splitting)
        writer.add_bos_token_id(start)
        writer.kv_data[0].pop(gguf.Keys.Tokenizer.ADD_BOS, None)
        if stated is not None:
            writer.add_add_bos_token(stated)

    assert edited(original, tmp_path, edit).encode("") == [start] * is_added


def test_a_template_for_tools_is_taken_by_its_name(original, tmp_path):
    templates = [{"name": name, "template": name + "{{ messages[-1].content }}"} for name in ("default", "tool_use")]
    template = edited(original, tmp_path, lambda writer: writer.add_chat_template(templates)).tokenizer.template
    assert template.render(QUESTION, None).startswith("default")
    assert template.render(QUESTION, [tool("find", [])]).startswith("tool_use")


def test_a_files_template_runs_in_the_sandbox(original, tmp_path):
    source = "{{ messages[-1].content }}{{ messages.__class__.__base__.__subclasses__() }}"
    frontend = edited(original, tmp_path, lambda writer: writer.add_chat_template(source))
    with pytest.raises(BadInputError, match="unsafe"):
        frontend.encode_chat(chat_of(QUESTION))


FAULTS = {
    "pre is falcon.*qwen2.*--skip-tokenizer-init": lambda writer: writer.add_tokenizer_pre("falcon"),
    "pre is default": lambda writer: writer.kv_data[0].pop(gguf.Keys.Tokenizer.PRE),
    "of the kind t5": lambda writer: writer.add_tokenizer_model("t5"),
    "damaged: the merge 'z z' gives no token": lambda writer: writer.add_token_merges(["z z"]),
    "damaged: two of its tokens": lambda writer: writer.add_token_list(["a"] * VOCAB),
    "400 tokens and 2 types": lambda writer: writer.add_token_types([1, 1]),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_tokeniser_that_is_unknown_or_damaged_is_refused(original, tmp_path, cause):
    with pytest.raises(BadInputError, match=cause):
        edited(original, tmp_path, FAULTS[cause])
