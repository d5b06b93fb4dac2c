"""Each of a syntax's markers is either a token of the vocabulary or plain text, and a grammar must write it as such."""

from collections.abc import Iterable, Mapping, Sequence, Set

from llguidance import LLTokenizer

from snugllm.text.constraints.rules import Rules, either
from snugllm.text.dialects.markup import TAG
from snugllm.text.tools import to_json

ANY_TEXT = "/(?s:.*)/"
SPACE = r"/[\s\x1c-\x1f]*/"  # what the parser skips between markers


class Markers:
    """This writes expressions for markers, and for the text between them.

    llguidance never takes a control token for the text that it spells, and neither does the parser. A token cannot be
    part of a terminal, so text that may hold one is cut into lexemes wherever one stands.
    """

    def __init__(
        self, rules: Rules, tokenizer: LLTokenizer, added_tokens: Mapping[str, int], favoured: Set[int]
    ) -> None:
        """The `favoured` tokens are those to which the request gives a positive bias."""
        self._rules = rules
        self._tokenizer = tokenizer
        self._added = added_tokens
        self._favoured = favoured

    def is_favoured(self, marker: str) -> bool:
        """Say whether the bias is for all of a marker's tokens. A string that may hold it might repeat it for ever."""
        if not self._favoured:
            return False
        spelling = [self._added[marker]] if marker in self._added else self._tokenizer.tokenize_str(marker)
        return all(token in self._favoured for token in spelling)

    def unfavoured(self, markers: Iterable[str]) -> list[str]:
        return [marker for marker in markers if not self.is_favoured(marker)]

    def token(self, marker: str) -> str | None:
        """Return the expression for a marker's token, or None if the marker is plain text."""
        token = self._added.get(marker)
        if token is None or not self._tokenizer.is_special_token(token):
            return None
        return f"<[{token}]>"

    def tokens(self, markers: Iterable[str]) -> list[str]:
        """Return the tokens of those markers that have one."""
        tokens = [self.token(marker) for marker in markers]
        return [token for token in tokens if token]

    def stretches(self, text: str, tokens: Sequence[str]) -> str:
        """Write any number of stretches of `text`, each of which ends in one of these tokens."""
        return f"({text} {self._rules.either(tokens)})*" if tokens else ""

    def literal(self, text: str) -> str:
        """Write a text of the syntax's own, in which each marker ends a lexeme or is its token."""
        parts = []
        start = 0
        for tag in TAG.finditer(text):
            token = self.token(tag[0])
            if token:
                parts += [to_json(text[start : tag.start()]), token]
            else:
                parts.append(to_json(text[start : tag.end()]))
            start = tag.end()
        parts.append(to_json(text[start:]))
        return " ".join(part for part in parts if part != '""') or '""'

    def spellings(self, markers: Iterable[str]) -> list[str]:
        """Return the literals of those markers that are plain text."""
        return [to_json(marker) for marker in markers if not self.token(marker)]

    def without(self, markers: Iterable[str]) -> str:
        """Name a terminal for any text that spells none of those markers that are plain text."""
        spellings = self.spellings(markers)
        if not spellings:
            return self._rules.terminal(ANY_TEXT)
        return self._rules.terminal(f"{ANY_TEXT} & ~({ANY_TEXT} {either(spellings)} {ANY_TEXT})")

    def then(self, text: str, marker: str, condition: str = ANY_TEXT) -> str:
        """Write `text` and then a marker. The lexeme, which holds a plain marker too, meets the `condition`."""
        token = self.token(marker)
        lexeme = f"({text})" if token else f"({text}) {to_json(marker)}"
        if condition != ANY_TEXT:
            lexeme = f"{lexeme} & {condition}"
        name = self._rules.terminal(lexeme)
        return f"{name} {token}" if token else name
