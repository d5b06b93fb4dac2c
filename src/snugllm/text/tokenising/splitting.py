"""A GGUF file only names the way in which its tokeniser splits a text before merging. These are those ways.

Each is as the model's own tokeniser has it, where llama.cpp has had to approximate.
"""

from typing import NamedTuple

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

# DeepSeek-V2's tokeniser lists the letters that have a case.
_DEEPSEEK_LETTERS = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376\u0377"
    "\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556"
    "\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a"
    "\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f"
    "\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b"
    "\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK_IDEOGRAPHS = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # Each in turn cuts its matches out of the pieces so far.
    composes: bool = False  # whether the text is first normalised to NFC
    keeps_words: bool = False  # whether a piece that is a token is taken as it is, whatever the merges would make
    adds_bos: bool = False  # if the file does not say


def _words(digits: str, letters: str = r"\p{L}") -> str:
    """Return GPT-4's pattern, with this one for digits and these classes for letters."""
    return "|".join([_CONTRACTION, f"{_LEAD}[{letters}]+", digits, rf" ?[^\s{letters}\p{{N}}]+[\r\n]*", _SPACES])


def _cased_words(digits: str, ending: str) -> str:
    """Return GPT-4o's pattern, in which a capital letter starts a word."""
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"]
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


_DEEPSEEK = (
    r"[\r\n]",
    rf"\s?[{_DEEPSEEK_LETTERS}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _DEEPSEEK_IDEOGRAPHS,
    _DIGIT,
)
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_IDEOGRAPHS, _DIGIT)
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
_GPT4O = _cased_words(_THREE_DIGITS, ending=f"{_CONTRACTION}?")

_BY_NAMES = {
    ("gpt-2", "gigachat"): Splitting((_GPT2,)),
    # The converter gives granite this name. llama.cpp then cuts digits off first, which granite's tokeniser does not.
    ("refact",): Splitting((_GPT2,)),
    ("smollm", "starcoder"): Splitting((_DIGIT, _GPT2)),
    ("llama-bpe", "llama3", "llama-v3"): Splitting((_words(_THREE_DIGITS),), keeps_words=True, adds_bos=True),
    ("dbrx", "smaug-bpe"): Splitting((_words(_THREE_DIGITS),)),
    ("glm4", "glm5"): Splitting((_words(_THREE_DIGITS),), keeps_words=True),
    ("qwen2", "deepseek-r1-qwen"): Splitting((_words(_DIGIT),), composes=True),
    ("qwen35",): Splitting((_words(_DIGIT, letters=r"\p{L}\p{M}"),), composes=True),
    ("tekken", "pixtral"): Splitting((_cased_words(_DIGIT, ending=""),), keeps_words=True, adds_bos=True),
    ("gpt-4o",): Splitting((_GPT4O,)),
    ("minimax-m2",): Splitting((_GPT4O,), composes=True),
    ("deepseek-llm",): Splitting(_DEEPSEEK),
    ("deepseek-coder",): Splitting(_DEEPSEEK_CODER),
    # The converter gives DeepSeek-V4 the second name.
    ("deepseek-v3", "joyai-llm"): Splitting(_DEEPSEEK_V3),
}
SPLITTINGS = {name: splitting for names, splitting in _BY_NAMES.items() for name in names}
"""These go by the values of `tokenizer.ggml.pre`. Kimi's is with its own tokeniser."""
