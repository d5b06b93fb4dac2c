"""This module wraps a model's tokeniser, and holds its chat template."""

import json
from collections.abc import Collection, Sequence
from functools import cached_property

from snugllm.checkpoint.config import Config
from snugllm.checkpoint.source import ModelSource
from snugllm.spec.errors import BadInputError
from snugllm.spec.messages import GrammarVocabulary
from snugllm.spec.options import Options
from snugllm.text.dialects.elements import DSML_TOKEN
from snugllm.text.dialects.markup import TAG
from snugllm.text.templates.rendering import ChatTemplate, GivenTemplate
from snugllm.text.tokenising.escaping import BREAK, Escaper, require_unicode
from snugllm.text.tokenising.length import refuse_if_too_long
from snugllm.text.tokenising.loading import ADVICE, load_backend, read_settings


class Tokenizer:
    """A tokeniser encodes and decodes text, through transformers or straight through the Rust library under it."""

    def __init__(self, source: ModelSource, options: Options) -> None:
        given = None if options.chat_template is None else GivenTemplate(options.chat_template)
        settings = read_settings(source)
        self._backend = load_backend(source, settings, trusted=options.trust_remote_code)
        self._rust = getattr(self._backend, "backend_tokenizer", None)
        if self._rust:
            self._rust.no_truncation()
            self._rust.no_padding()
        added = self._backend.added_tokens_decoder
        self.added_tokens: dict[str, int] = {token.content: index for index, token in added.items()}
        added_special = [index for index, token in added.items() if token.special]
        self.special_ids = frozenset([*self._backend.all_special_ids, *added_special])
        # Several families do not call the tokens of roles, calls and reasoning special.
        self.control_tokens = [
            text
            for text, index in self.added_tokens.items()
            if index in self.special_ids or TAG.fullmatch(text) or text == DSML_TOKEN
        ]
        # With no files at all, transformers makes some families a tokeniser of special tokens alone.
        if not self.decode(self._encode("a 1"), hidden=self.special_ids).strip():
            raise BadInputError(f"{source.location} has no tokeniser. {ADVICE}")
        self.eos_token_id: int | None = self._backend.eos_token_id
        self._opening, self._closing = self._around_prompts(settings)
        self.template = ChatTemplate(self._backend, source.name, given)

    def encode(self, text: str, *, add_special_tokens: bool = True, most: int | None = None) -> list[int]:
        """Tokenise a text, in which a control token's spelling becomes that token. Other threads run meanwhile.

        The tokens that open a prompt are added unless the text begins with them. A text that has clearly more than
        `most` tokens is refused, at a cost in proportion to `most`.
        """
        require_unicode(text)
        refuse_if_too_long(text, most, self._encode)
        tokens = self._encode(text)
        if not add_special_tokens:
            return tokens
        if tokens[: len(self._opening)] != self._opening:
            tokens = self._opening + tokens
        return tokens + self._closing

    def encode_escaped(self, text: str, *, most: int | None = None) -> list[int]:
        """Tokenise a rendered chat, in which no token spans a BREAK. `most` is as for `encode`."""
        refuse_if_too_long(text, most, self.encode_escaped)
        first, *others = text.split(BREAK)
        tokens = self.encode(first, add_special_tokens=False)
        # SentencePiece puts a space before a text, so each further part goes behind a line that is then taken off.
        line = self.encode("\n", add_special_tokens=False)
        for part in others:
            behind = self.encode("\n" + part, add_special_tokens=False)
            if behind[: len(line)] == line:
                tokens += behind[len(line) :]
            else:
                tokens += self.encode(part, add_special_tokens=False)
        return tokens

    def encode_plain(self, text: str) -> list[int]:
        """Tokenise a text in which no spelling becomes a control token."""
        if hasattr(self._backend, "encode_plain"):  # Kimi's needs no escaping, which would change the tokens.
            return list(self._backend.encode_plain(text))
        return self.encode_escaped(self.escape(text))

    @cached_property
    def escape(self) -> Escaper:
        """This marks a client's text for `encode_escaped`."""
        return Escaper(self.control_tokens)

    def decode(self, tokens: Sequence[int], *, hidden: Collection[int] = ()) -> str:
        shown = [token for token in tokens if token not in hidden]
        if self._rust:  # Going through transformers takes far longer, and this runs twice for each token.
            return str(self._rust.decode(shown, skip_special_tokens=False))
        return str(self._backend.decode(shown, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def token_text(self, token: int) -> str:
        """Decode one token behind a letter, since SentencePiece drops the space that a text begins with."""
        return self.decode([*self._letter, token]).partition("a")[2]

    @cached_property
    def _letter(self) -> list[int]:
        return self.encode("a", add_special_tokens=False)

    def vocabulary(self, size: int, eos: Collection[int]) -> GrammarVocabulary | None:
        """Return what grammars need to know, or None if the tokeniser is of no kind that llguidance reads."""
        if self._rust:
            return GrammarVocabulary(size=size, eos=sorted(eos), source=self._for_grammars(self._rust.to_str()))
        encoding = getattr(self._backend, "model", None)  # Kimi's is tiktoken's.
        if encoding is None or not hasattr(encoding, "_mergeable_ranks"):
            return None
        special = {text: token for text, token in encoding._special_tokens.items() if token < size}
        return GrammarVocabulary(
            size=size, eos=sorted(eos), source=encoding._pat_str, ranks=encoding._mergeable_ranks, special=special
        )

    def _for_grammars(self, source: str) -> str:
        """Call DSML's token special. llguidance takes any other for text, unless it stands in angle brackets."""
        if DSML_TOKEN not in self.added_tokens:
            return source
        whole = json.loads(source)
        for token in whole["added_tokens"]:
            token["special"] |= token["content"] == DSML_TOKEN
        return json.dumps(whole, ensure_ascii=False)

    def _encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        if self._rust:  # transformers would also keep each token's text, and free them all while other threads wait.
            return list(self._rust.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)
        return list(self._backend.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def _around_prompts(self, settings: Config) -> tuple[list[int], list[int]]:
        """Return the tokens that go before a raw prompt and after it.

        They are what the tokeniser itself adds, corrected by tokenizer_config.json, whose word transformers 5 drops.
        """
        bare = self._encode("a 1")
        whole = self._encode("a 1", add_special_tokens=True)
        start = whole.index(bare[0])
        opening = whole[:start]
        closing = whole[start + len(bare) :]
        bos = self._backend.bos_token_id
        if not settings.get("add_bos_token", bool, bos in opening):
            opening = [token for token in opening if token != bos]
        elif bos is not None and bos not in opening:
            opening = [bos, *opening]
        # An end token would end the text that the model is to continue, so add_eos_token only ever takes one away.
        if not settings.get("add_eos_token", bool, True):
            closing = [token for token in closing if token != self.eos_token_id]
        return opening, closing
