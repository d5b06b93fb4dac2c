"""This makes a tokeniser of a GGUF file's vocabulary, with the libraries that the model's own would use."""

from typing import Any

from gguf import Keys, TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.tokenization_utils_base import generate_merges

from snugllm.checkpoint.gguf.vocabulary import GgufVocabulary
from snugllm.spec.errors import BadInputError, as_bad_input
from snugllm.text.tokenising.kimi import KimiTokenizer
from snugllm.text.tokenising.splitting import SPLITTINGS, Splitting

_ADVICE = "Use another file, or use --skip-tokenizer-init and send token ids."
_KIMI = "kimi-k2"
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece spells it
_NAMED_TOKENS = {
    "bos_token": Keys.Tokenizer.BOS_ID,
    "eos_token": Keys.Tokenizer.EOS_ID,
    "unk_token": Keys.Tokenizer.UNK_ID,
    "pad_token": Keys.Tokenizer.PAD_ID,
}


def build_backend(vocabulary: GgufVocabulary) -> Any:
    """Return the tokeniser as transformers has it. A way of tokenising that is not known is refused, never guessed."""
    metadata = vocabulary.metadata
    if not vocabulary.tokens:
        raise BadInputError(f"{metadata.origin} has no tokeniser. {_ADVICE}")
    kind = metadata.get(Keys.Tokenizer.MODEL, str)
    splitting = metadata.get(Keys.Tokenizer.PRE, str, "default")
    with as_bad_input(f"The tokeniser in {metadata.origin} is damaged", Exception):  # tokenizers has no type of its own
        if kind == "llama":
            return _wrap(_sentencepiece(vocabulary), vocabulary, adds_bos=True)
        if kind == "gemma4":
            return _wrap(_character_pairs(vocabulary), vocabulary, adds_bos=True)
        if kind != "gpt2":
            raise BadInputError(
                f"{metadata.origin} has a tokeniser of the kind {kind:.80}, which Snug does not support. {_ADVICE}"
            )
        if splitting == _KIMI:
            return _kimi(vocabulary)
        if splitting not in SPLITTINGS:
            raise BadInputError(
                f"{metadata.origin} splits text in a way that Snug does not know: its {Keys.Tokenizer.PRE} is "
                f"{splitting:.80}, and Snug knows {', '.join(sorted([*SPLITTINGS, _KIMI]))}. {_ADVICE}"
            )
        known = SPLITTINGS[splitting]
        return _wrap(_byte_pairs(vocabulary, known), vocabulary, adds_bos=known.adds_bos)


def _byte_pairs(vocabulary: GgufVocabulary, splitting: Splitting) -> Tokenizer:
    """Return a tokeniser that merges bytes, as GPT-2's does."""
    ids = _ids(vocabulary)
    tokenizer = Tokenizer(models.BPE(ids, _merges(vocabulary, ids), ignore_merges=splitting.keeps_words))
    if vocabulary.metadata.get("tokenizer.ggml.normalizer.nfc", bool, splitting.composes):
        tokenizer.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    into_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, into_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _character_pairs(vocabulary: GgufVocabulary) -> Tokenizer:
    """Return a tokeniser like SentencePiece's, but whose merges the file lists, as Gemma 4's does."""
    ids = _ids(vocabulary)
    return _over_characters(vocabulary, ids, _merges(vocabulary, ids), adds_space=False)


def _sentencepiece(vocabulary: GgufVocabulary) -> Tokenizer:
    """Return a tokeniser that merges characters by their pieces' scores."""
    metadata = vocabulary.metadata
    ids = _ids(vocabulary)
    scores = metadata.get(Keys.Tokenizer.SCORES, list[float], [0.0] * len(vocabulary.tokens))
    pieces = {text: token for text, token in ids.items() if vocabulary.types[token] == TokenType.NORMAL}
    by_score = {text: scores[token] for text, token in pieces.items()}
    # A file that was made without tokenizer.model has one score for all. The pieces' order then ranks them.
    merges = generate_merges(pieces, by_score if len(set(by_score.values())) > 1 else None)
    return _over_characters(vocabulary, ids, merges, adds_space=True)


def _over_characters(
    vocabulary: GgufVocabulary, ids: dict[str, int], merges: list[tuple[str, str]], *, adds_space: bool
) -> Tokenizer:
    """Return a tokeniser that spells rare characters in bytes. `adds_space` counts if the file does not say."""
    unknown = vocabulary.spelling(Keys.Tokenizer.UNK_ID)
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))

    adds_space = vocabulary.metadata.get(Keys.Tokenizer.ADD_PREFIX, bool, adds_space)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "always" if adds_space else "never", split=False)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if adds_space else steps)
    return tokenizer


def _kimi(vocabulary: GgufVocabulary) -> KimiTokenizer:
    """Return Kimi's own tokeniser, which also shows tools to the template as the model expects them."""
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    ranks = {
        bytes(map(byte_of.__getitem__, text)): token
        for text, token in _ids(vocabulary).items()
        if vocabulary.types[token] == TokenType.NORMAL
    }
    return KimiTokenizer(ranks, _added(vocabulary), **_settings(vocabulary))


def _wrap(tokenizer: Tokenizer, vocabulary: GgufVocabulary, *, adds_bos: bool) -> PreTrainedTokenizerFast:
    tokenizer.add_tokens(list(_added(vocabulary).values()))
    settings = _settings(vocabulary)
    adds_bos = vocabulary.metadata.get(Keys.Tokenizer.ADD_BOS, bool, adds_bos) and "bos_token" in settings
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, add_bos_token=adds_bos, **settings)


def _ids(vocabulary: GgufVocabulary) -> dict[str, int]:
    """Return each token's id. The converter pads a vocabulary with unused tokens, which must give no text."""
    used = len(vocabulary.tokens)
    while used and vocabulary.types[used - 1] == TokenType.UNUSED:
        used -= 1
    ids = {text: token for token, text in enumerate(vocabulary.tokens[:used])}
    if len(ids) != used:
        raise ValueError("two of its tokens are spelled alike")
    return ids


def _merges(vocabulary: GgufVocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    merges = []
    for merge in vocabulary.metadata.get(Keys.Tokenizer.MERGES, list[str]):
        left, _, right = merge.partition(" ")
        if left + right not in ids:  # The library would panic on some of these.
            raise ValueError(f"the merge {merge!r:.80} gives no token")
        merges.append((left, right))
    return merges


def _added(vocabulary: GgufVocabulary) -> dict[int, AddedToken]:
    return {
        token: AddedToken(vocabulary.tokens[token], special=is_special, normalized=False)
        for token, is_special in vocabulary.added.items()
    }


def _settings(vocabulary: GgufVocabulary) -> dict[str, Any]:
    """Return what tokenizer_config.json would hold.

    transformers takes a named token for a special one, so an ordinary token that stands in for one is left out.
    """
    named = {name: vocabulary.token(key) for name, key in _NAMED_TOKENS.items()}
    is_kept = {*vocabulary.added, named["eos_token"]}
    spellings = {
        name: vocabulary.tokens[token] for name, token in named.items() if token is not None and token in is_kept
    }
    return {**spellings, "chat_template": vocabulary.chat_templates()}
