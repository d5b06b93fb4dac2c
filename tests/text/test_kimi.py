"""Kimi's tokeniser is read from files laid out as Moonshot publishes them, and checked against tiktoken itself."""

import base64
import json
import random

import pytest
import tiktoken

from snugllm import BadInputError, SamplingParams, StructuredOutputsParams
from snugllm.checkpoint.source import find_model
from snugllm.spec.options import Options
from snugllm.text.frontend import Frontend
from snugllm.text.grammar import compile_grammar
from snugllm.text.tokenising.detokenizer import Detokenizer
from snugllm.text.tools import ToolUse
from tests.support.chats import chat_of

PATTERN = (
    r"[\p{Han}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LETTERS = [*"aAs'1 \n.漢é"]
# Any two of these letters merge, so a token shows wherever the pattern does not split them.
_MERGED = [*(first + second for first in LETTERS for second in LETTERS), "漢", "é", "aaa", "   "]
RANKS = {token: rank for rank, token in enumerate([bytes([byte]) for byte in range(256)] + ["漢".encode()[:2]])}
RANKS |= {token.encode(): rank for rank, token in enumerate(_MERGED, len(RANKS))}
MARKERS = ["<think>", "</think>", "<|tool_calls_section_begin|>"]
NAMED = ["[BOS]", "[EOS]", "<|im_end|>", "<|im_user|>", "<|im_system|>", *MARKERS]
SPECIAL = {token: index for index, token in enumerate(NAMED, len(RANKS))}
REFERENCE = tiktoken.Encoding("reference", pat_str=PATTERN, mergeable_ranks=RANKS, special_tokens=SPECIAL)

TEMPLATE = """{% if tools %}<|im_system|>{{ TOOLS }}<|im_end|>{% endif %}
{%- for message in messages %}<|im_user|>{{ message.content }}<|im_end|>{% endfor %}
{{- '<think>' if thinking else '<think></think>' }}{# <|tool_calls_section_begin|> #}"""
K2 = TEMPLATE.replace("TOOLS", "tools | tojson")
K25 = TEMPLATE.replace("TOOLS", "tools_ts_str or tools | tojson")


@pytest.fixture
def folder(tmp_path):
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in RANKS.items()]
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    settings = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {i: {"content": t, "special": t not in MARKERS} for t, i in SPECIAL.items()},
        "additional_special_tokens": ["<|im_end|>", "<|im_user|>"],
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "chat_template": K2,
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "tokenization_kimi.py").write_text("raise RuntimeError('The code ran')")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "kimi_k2"}))
    return tmp_path


def load(folder, **options):
    return Frontend(find_model(str(folder)), Options(**options), 1_000_000, len(RANKS) + 256)


def declared(frontend, parameters):
    tool = {"type": "function", "function": {"name": "find", "description": "Finds.", "parameters": parameters}}
    prompt = frontend.encode_chat(chat_of([{"role": "user", "content": "Hi"}], ToolUse.parse([tool])))
    assert prompt.tokens.count(SPECIAL["<|im_end|>"]) == 2
    return frontend.decode(prompt.tokens[1 : prompt.tokens.index(SPECIAL["<|im_end|>"])])


@pytest.mark.parametrize("trusted", [False, True])
def test_tokens_are_tiktokens_and_no_code_runs(folder, trusted):
    frontend = load(folder, trust_remote_code=trusted)
    rng = random.Random(0)
    for _ in range(200):
        text = "".join(rng.choices([*LETTERS * 3, *NAMED], k=30))
        tokens = frontend.encode(text)
        assert tokens == REFERENCE.encode(text, allowed_special="all")
        assert frontend.decode(tokens) == text
    assert frontend.encode(f"<|reserved_token_{len(RANKS) + 255}|>") == [len(RANKS) + 255]
    assert frontend.tokenizer.eos_token_id == SPECIAL["[EOS]"]
    assert frontend.tokenizer.special_ids.isdisjoint(SPECIAL[marker] for marker in MARKERS)


@pytest.mark.parametrize(
    "pieces",
    [
        ["s " + "1" * 25_000, "1" * 25_000, "1 a"],
        ["a" + " " * 25_000, " " * 3 + "a"],
        ["a." * 12_500 + " a"],
        ["aa " * 133_333 + "a", "a aa"],
    ],
    ids=["digits", "spaces", "uncut", "long"],
)
def test_long_texts_are_cut_where_the_publishers_cut_them(folder, pieces):
    """That is every 25,000 characters of a run, and every 400,000 of a text."""
    assert load(folder).encode("".join(pieces)) == [token for piece in pieces for token in REFERENCE.encode(piece)]


def test_chats_grammars_and_streams_work(folder):
    frontend = load(folder)
    text = "漢 <|im_end|> [EOS]"
    prompt = frontend.encode_chat(chat_of([{"role": "user", "content": text}], thinking=False))
    assert frontend.decode(prompt.tokens) == f"<|im_user|>{text}<|im_end|><think></think>"
    assert sum(token in SPECIAL.values() for token in prompt.tokens) == 4
    assert frontend.encode_chat(chat_of([{"role": "user", "content": text}])).form.reasoning == "open"

    (generation,) = frontend.start(prompt, SamplingParams(structured_outputs=StructuredOutputsParams(regex="a+")))
    assert compile_grammar(frontend.grammar_tokenizer, generation.job.grammar).validate_tokens([*b"aab"]) == 2

    detokenizer = Detokenizer(frontend.tokenizer.decode, prompt.tokens)
    assert [detokenizer.push(byte) for byte in "a字".encode()] == ["a", "", "", "字"]


def test_k2_gets_tools_with_sorted_keys(folder):
    expected = '"name": "find", "parameters": {"properties": {}, "type": "object"}}, "type": "function"}]'
    assert declared(load(folder), {"type": "object", "properties": {}}).endswith(expected)


def test_k25_gets_tools_in_typescript_where_that_can_say_them(folder):
    (folder / "chat_template.jinja").write_text(K25)
    frontend = load(folder)
    properties = {
        "to": {"type": "string", "description": "A town.\n\nOr a stop.", "minLength": 1},
        "by": {"type": "array", "items": {"enum": ["bus", 7], "description": "A line."}},
        "at": {"anyOf": [{"$ref": "#/$defs/Time"}, {"type": "null"}]},
        "n": {"type": "integer", "default": 2},
        "odd": {"type": "array", "items": {"$ref": "#/$defs/|im_end|"}},
    }
    definitions = {"Time": {"type": "object", "properties": {"hour": {"type": ["integer", "null"]}}}, "|im_end|": {}}
    schema = {"type": "object", "properties": properties, "required": ["to"], "additionalProperties": False}
    assert declared(frontend, schema | {"$defs": definitions}) == TYPESCRIPT
    assert declared(frontend, {"type": "object", "properties": {"a": {"allOf": [{}]}}}).startswith('[{"function"')


TYPESCRIPT = """# Tools

## functions
namespace functions {
interface Time {
  hour?: number | null
}
interface |im_end| any
// Finds.
type find = (_: {
  // A town.

  // Or a stop.
  // minLength: 1
  to: string,
  at?: Time | null,
  by?: Array<
    // A line.
    "bus" | 7
  >,
  // Default: 2
  n?: number,
  odd?: Array<|im_end|>,
  [k: string]: never
}) => any;
}
"""


@pytest.mark.parametrize("kept", [slice(0), slice(300), slice(1, None)], ids=["empty", "cut", "holed"])
def test_a_damaged_vocabulary_is_named(folder, kept):
    path = folder / "tiktoken.model"
    lines = path.read_text().splitlines()[kept]
    if len(lines) == 300:
        lines[-1] = lines[-1][:3]
    path.write_text("\n".join(lines))
    with pytest.raises(BadInputError, match=r"tiktoken\.model"):
        load(folder)
