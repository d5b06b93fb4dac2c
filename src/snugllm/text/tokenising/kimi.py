"""This module reads Kimi's tokeniser from its tiktoken.model, without the code that comes with the model.

The pattern, the special tokens, the cuts in long texts and the template's variables are those of Moonshot's
tokenization_kimi.py.
"""

import base64
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import tiktoken
from tokenizers import AddedToken
from transformers import PreTrainedTokenizerBase

from snugllm.text.templates.typescript import UnwritableSchemaError, declare_tools
from snugllm.text.tokenising.escaping import BREAK, Escaper

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
_RESERVED_TOKENS = 256  # They follow the vocabulary, and tokenizer_config.json names some of them.

# tiktoken fails on longer texts, and on longer runs of white space or of anything else.
_LONGEST_TEXT = 400_000
_LONGEST_RUN = 25_000
_LONG_RUN = re.compile(rf"(?<!\s)\s{{{_LONGEST_RUN},}}|(?<!\S)\S{{{_LONGEST_RUN},}}")


class KimiTokenizer(PreTrainedTokenizerBase):
    """In this tokeniser, transformers reads the settings and renders chats, and tiktoken does the rest."""

    vocab_files_names = {"vocab_file": "tiktoken.model"}  # noqa: RUF012  (transformers declares it so.)

    def __init__(
        self, vocab_file: str | dict[bytes, int], added_tokens_decoder: Mapping[int, AddedToken], **settings: Any
    ) -> None:
        """`vocab_file` is the path of tiktoken.model, or else the ranks that it would hold."""
        super().__init__(**{"bos_token": "[BOS]", "eos_token": "[EOS]", **settings})  # type: ignore[no-untyped-call]
        ranks = vocab_file if isinstance(vocab_file, dict) else _read_ranks(Path(vocab_file))
        _require_whole(ranks)
        self._added = {
            index: added_tokens_decoder.get(index) or AddedToken(f"<|reserved_token_{index}|>", special=True)
            for index in range(len(ranks), len(ranks) + _RESERVED_TOKENS)
        }
        self._special = {token.content: index for index, token in self._added.items()}
        if self.eos_token not in self._special:
            raise ValueError(
                f"{self.eos_token} is not among the tokens that follow the {len(ranks)} of tiktoken.model, "
                "which may be cut short."
            )
        self.model = tiktoken.Encoding("kimi", pat_str=_PATTERN, mergeable_ranks=ranks, special_tokens=self._special)
        spellings = sorted(self._special, key=len, reverse=True)
        self._spelling = re.compile(f"({'|'.join(map(re.escape, spellings))})")
        self._escape = Escaper(spellings)

    @property
    def added_tokens_decoder(self) -> dict[int, AddedToken]:
        return self._added

    @property
    def all_special_ids(self) -> list[int]:
        return [self._special[token] for token in self.all_special_tokens if token in self._special]

    def convert_tokens_to_ids(self, tokens: Any) -> Any:
        """Return the id of a special token, which is all that transformers asks of this."""
        return self._special.get(tokens)

    def encode(self, text: str, **_: Any) -> list[int]:
        """Tokenise a text, and add nothing to it. Special tokens are found first, so that no cut falls inside one."""
        tokens = []
        for part in self._spelling.split(text):
            if part in self._special:
                tokens.append(self._special[part])
            else:
                tokens += self.encode_plain(part)
        return tokens

    def encode_plain(self, text: str) -> list[int]:
        """Tokenise a text in which nothing is a special token."""
        return [token for piece in _pieces(text) for token in self.model.encode_ordinary(piece)]

    def decode(self, tokens: list[int], **_: Any) -> str:  # type: ignore[override]
        """Return the tokens' text. A model may have more rows than its tokeniser has tokens, and those have none."""
        return self.model.decode([token for token in tokens if token < self.model.n_vocab])

    def apply_chat_template(self, conversation: Any, tools: Any = None, **variables: Any) -> Any:  # type: ignore[override]
        """Render a chat with the tools' keys sorted, and for Kimi-K2.5's template with the tools in TypeScript."""
        tools = _sorted_keys(tools)
        variables.setdefault("thinking", True)
        if tools and "tools_ts_str" in self.get_chat_template(variables.get("chat_template"), tools):
            with suppress(UnwritableSchemaError):  # The template then shows the tools as JSON.
                # It is escaped afresh, since TypeScript's angle brackets could complete a control token.
                variables["tools_ts_str"] = self._escape(declare_tools(tools).replace(BREAK, ""))
        return super().apply_chat_template(conversation, tools=tools, **variables)


def _read_ranks(path: Path) -> dict[bytes, int]:
    """Read a token and its rank from each line. tiktoken's own reader would go on using a stale copy."""
    try:
        lines = (line.split() for line in path.read_bytes().splitlines() if line.strip())
        return {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
    except ValueError as error:
        raise ValueError(f"tiktoken.model is damaged, or is only a pointer to the file: {error}") from error


def _require_whole(ranks: Mapping[bytes, int]) -> None:
    has_every_byte = all(bytes([byte]) in ranks for byte in range(256))
    if not has_every_byte or sorted(ranks.values()) != list(range(len(ranks))):
        raise ValueError("tiktoken.model lacks some of its tokens.")


def _pieces(text: str) -> Iterator[str]:
    """Cut a text where the publishers do, since the cuts change its tokens."""
    for first in range(0, len(text), _LONGEST_TEXT):
        block = text[first : first + _LONGEST_TEXT]
        start = 0
        for run in _LONG_RUN.finditer(block):
            for cut in range(run.start() + _LONGEST_RUN, run.end(), _LONGEST_RUN):
                yield block[start:cut]
                start = cut
        yield block[start:]


def _sorted_keys(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _sorted_keys(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return [_sorted_keys(item) for item in value]
    return value
