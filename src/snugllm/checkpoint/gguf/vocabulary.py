"""This reads what a GGUF file says of its tokens and its chat templates. text/tokenising/ makes a tokeniser of it."""

from functools import cached_property

from gguf import Keys, TokenType

from snugllm.checkpoint.gguf.metadata import Metadata

# A file names few of its end tokens, so llama.cpp also ends an answer at these, and at those of code completion.
_END_KEYS = (
    Keys.Tokenizer.EOS_ID,
    Keys.Tokenizer.EOT_ID,
    Keys.Tokenizer.EOM_ID,
    Keys.Tokenizer.FIM_PAD_ID,
    Keys.Tokenizer.FIM_REP_ID,
    Keys.Tokenizer.FIM_SEP_ID,
)
_END_SPELLINGS = frozenset(
    """
    </s> <eos> <EOT> _<EOT> [EOS] [EOT] [e~[ <end_of_turn> <end_of_utterance> <turn|> <|tool_response>
    <|end|> <|endoftext|> <|end_of_text|> <|eot|> <|eot_id|> <|eom_id|> <|im_end|> <|ifm|im_end|>
    <|return|> <|call|> <|calls|> <|flush|> <\uff5cend\u2581of\u2581sentence\uff5c>
    <|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD] <|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame> <|file_sep|>
    """.split()  # noqa: SIM905  (A list would take a line for each.)
)


class GgufVocabulary:
    """A vocabulary has a spelling and a type for each token. A file may have none."""

    def __init__(self, metadata: Metadata) -> None:
        self.metadata = metadata
        self.tokens = metadata.get(Keys.Tokenizer.LIST, list[str], [])
        self.types = metadata.get(Keys.Tokenizer.TOKEN_TYPE, list[int], [TokenType.NORMAL.value] * len(self.tokens))
        if len(self.types) != len(self.tokens):
            raise metadata.error(f"there are {len(self.tokens):,} tokens and {len(self.types):,} types of token")

    @cached_property
    def added(self) -> dict[int, bool]:
        """These tokens are found in a text before it is split. Each comes with whether it is special."""
        ends = set(self.end_tokens)
        kinds = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
        return {
            token: kind != TokenType.USER_DEFINED or token in ends
            for token, kind in enumerate(self.types)
            if kind in kinds
        }

    @cached_property
    def end_tokens(self) -> list[int]:
        """These end an answer. An ordinary token never does by its spelling alone: Qwen has </s> as plain text."""
        named = {self.token(key) for key in _END_KEYS}
        spelled = {
            text: token
            for token, (text, kind) in enumerate(zip(self.tokens, self.types, strict=True))
            if text in _END_SPELLINGS and kind != TokenType.NORMAL
        }
        if "<|call|>" in spelled or "<|calls|>" in spelled:  # In these formats, it only ends one message of an answer.
            spelled.pop("<|end|>", None)
        return sorted(token for token in {*named, *spelled.values()} if token is not None)

    def token(self, key: str) -> int | None:
        """Return the token that a key names. As in llama.cpp, a number outside the vocabulary stands for none."""
        token = self.metadata.get(key, int, -1)
        is_outside = token < 0 or (self.tokens and token >= len(self.tokens))
        return None if is_outside else token

    def spelling(self, key: str) -> str | None:
        token = self.token(key)
        return None if token is None else self.tokens[token]

    def chat_templates(self) -> str | dict[str, str] | None:
        """Return the template, or several by their names, as transformers takes them."""
        keys = {"default": Keys.Tokenizer.CHAT_TEMPLATE}
        for name in self.metadata.get(Keys.Tokenizer.CHAT_TEMPLATES, list[str], []):
            keys[name] = Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=name)
        templates = {name: self.metadata.get(key, str) for name, key in keys.items() if key in self.metadata}
        return templates["default"] if list(templates) == ["default"] else templates or None
