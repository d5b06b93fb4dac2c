"""Log-probabilities, in the three shapes that clients read."""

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

    content = [
        _encoded(entry(token, score.logprob) | {"top_logprobs": [entry(*pair) for pair in score.likeliest.items()]})
        for token, score in zip(tokens, scores, strict=True)
    ]
    return {"content": content, "refusal": None}


def for_prompt(token_bytes: TokenBytes, prompt: Sequence[int], scores: Sequence[TokenScore]) -> list[Any]:
    """vLLM's `prompt_logprobs`."""

    def entry(token: int, logprob: float, rank: int) -> dict[str, Any]:
        return {"logprob": max(_LEAST, logprob), "rank": rank, "decoded_token": _name(token_bytes(token))}

    def entries(token: int, score: TokenScore) -> msgspec.Raw:
        return _encoded({each: entry(each, *place) for each, place in score.ranked(token).items()})

    return [None, *map(entries, prompt[1:], scores)]


class CompletionLogprobs:
    """One choice's. Offsets count characters, and run on from one call to the next."""

    def __init__(self, token_bytes: TokenBytes) -> None:
        self._token_bytes = token_bytes
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def __call__(self, tokens: Sequence[int], scores: Sequence[TokenScore | None]) -> dict[str, Any]:
        spellings, offsets = list(map(self._token_bytes, tokens)), []
        for spelt in spellings:
            offsets.append(self._offset)
            self._offset += len(self._decoder.decode(spelt))
        return {
            "tokens": list(map(_name, spellings)),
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
    except UnicodeDecodeError:  # part of a character
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelt)
