"""Clients read log-probabilities in three shapes."""

import codecs
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import msgspec

from snugllm.spec.sampling import TokenScore

TokenBytes: TypeAlias = Callable[[int], bytes]

_LEAST = -9999.0  # JSON has no infinity.


def for_chat(token_bytes: TokenBytes, tokens: Sequence[int], scores: Sequence[TokenScore]) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        spelt = token_bytes(token)
        return {"token": _name(spelt), "logprob": max(_LEAST, logprob), "bytes": list(spelt)}

    content = []
    for token, score in zip(tokens, scores, strict=True):
        likeliest = [entry(candidate, logprob) for candidate, logprob in score.likeliest.items()]
        content.append(_encoded(entry(token, score.logprob) | {"top_logprobs": likeliest}))
    return {"content": content, "refusal": None}


def for_prompt(token_bytes: TokenBytes, prompt: Sequence[int], scores: Sequence[TokenScore]) -> list[Any]:
    """Return vLLM's `prompt_logprobs`."""
    positions: list[msgspec.Raw | None] = [None]  # The first token has no score.
    for token, score in zip(prompt[1:], scores, strict=False):
        entries = {
            candidate: {"logprob": max(_LEAST, logprob), "rank": rank, "decoded_token": _name(token_bytes(candidate))}
            for candidate, (logprob, rank) in score.ranked(token).items()
        }
        positions.append(_encoded(entries))
    return positions


class CompletionLogprobs:
    """This writes one choice's log-probabilities. Offsets count characters, and run on from one call to the next."""

    def __init__(self, token_bytes: TokenBytes) -> None:
        self._token_bytes = token_bytes
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def __call__(self, tokens: Sequence[int], scores: Sequence[TokenScore | None]) -> dict[str, Any]:
        spellings = [self._token_bytes(token) for token in tokens]
        offsets = []
        for spelt in spellings:
            offsets.append(self._offset)
            self._offset += len(self._decoder.decode(spelt))
        return {
            "tokens": [_name(spelt) for spelt in spellings],
            "token_logprobs": [score and max(_LEAST, score.logprob) for score in scores],
            "top_logprobs": [score and self._top(token, score) for token, score in zip(tokens, scores, strict=True)],
            "text_offset": offsets,
        }

    def _top(self, token: int, score: TokenScore) -> dict[str, float]:
        top: dict[str, float] = {}
        for each, logprob in (*score.likeliest.items(), (token, score.logprob)):
            top.setdefault(_name(self._token_bytes(each)), max(_LEAST, logprob))
        return top


def _encoded(entries: object) -> msgspec.Raw:
    """Encode one token's entries at once. As objects they take many times the room, and pause the collector."""
    return msgspec.Raw(msgspec.json.encode(entries))


def _name(spelt: bytes) -> str:
    try:
        return spelt.decode()
    except UnicodeDecodeError:  # The token is part of a character.
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelt)
