"""How tokens are drawn, and when to stop."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from msgspec import Struct

from snugllm.spec.errors import BadInputError
from snugllm.spec.options import option

MOST_LOGPROBS = 20
MOST_BIASES = 1024
MOST_CHOICES = 128

# name: (kind, least, most). The bounds keep every product finite in float32.
_RANGES: dict[str, tuple[type, float, float]] = {
    "n": (Integral, 1, MOST_CHOICES),
    "temperature": (Real, 0, 1000),
    "top_k": (Integral, -1, 2**63),
    "top_p": (Real, 0, 1),
    "min_p": (Real, 0, 1),
    "repetition_penalty": (Real, 0.001, 1000),
    "presence_penalty": (Real, -2, 2),
    "frequency_penalty": (Real, -2, 2),
    "seed": (Integral, -(2**63), 2**64 - 1),
    "max_tokens": (Integral, 1, 2**63),
    "logprobs": (Integral, 0, MOST_LOGPROBS),
    "prompt_logprobs": (Integral, 0, MOST_LOGPROBS),
}


def require_few_biases(biases: Mapping[Any, Any]) -> None:
    if len(biases) > MOST_BIASES:
        raise BadInputError(f"logit_bias may have {MOST_BIASES} tokens, not {len(biases)}.")


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """What the answer must be, after any reasoning. Give one of these."""

    json: Mapping[str, Any] | str | None = None  # a schema
    json_object: bool = False
    regex: str | None = None
    choice: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if sum(value is not None and value is not False for value in vars(self).values()) != 1:
            raise BadInputError("structured_outputs must have exactly one of json, json_object, regex and choice.")
        if self.choice is not None and (
            isinstance(self.choice, str) or not self.choice or not all(isinstance(text, str) for text in self.choice)
        ):
            raise BadInputError("choice must be a list of at least one string.")


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """A request's settings. One left as None comes from `generation_config.json`, or has no effect."""

    n: int = 1  # answers to each prompt
    temperature: float | None = option(None, "0 is greedy.")
    top_k: int | None = option(None, "Draw from this many of the likeliest tokens; 0 or -1 keeps all.")
    top_p: float | None = option(None, "Draw from the likeliest tokens that hold this share of the probability.")
    min_p: float | None = option(None, "Drop tokens less likely than this share of the likeliest.")
    repetition_penalty: float | None = option(None, "Above 1, discourages tokens of the prompt and the answer.")
    presence_penalty: float | None = option(None, "Taken off the logit of each token that the answer has.")
    frequency_penalty: float | None = option(None, "Taken off a logit for each time the answer has the token.")
    seed: int | None = option(None, "Makes the draws repeatable.")
    max_tokens: int | None = option(None, "Longest answer; by default it may fill the context.")
    stop: str | Sequence[str] | None = option(None, "Text that ends the answer, and is not part of it.")
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = option(False, "Go on past the end-of-sequence token.")
    skip_special_tokens: bool = True
    # Score each token of the answer, or of the prompt, and list this many of the likeliest beside it.
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logit_bias: Mapping[int, float] | None = None  # added to these tokens' logits
    structured_outputs: StructuredOutputsParams | None = None

    def __post_init__(self) -> None:
        for name, (kind, least, most) in _RANGES.items():
            value = getattr(self, name)
            if value is None:
                continue
            if isinstance(value, bool) or not isinstance(value, kind):
                noun = "a whole number" if kind is Integral else "a number"
                raise BadInputError(f"{name} must be {noun}, not {value!r}.")
            if not least <= getattr(self, name) <= most:
                raise BadInputError(f"{name} must be between {least:g} and {most:g}, not {value}.")
        if not all(isinstance(text, str) and text for text in self.stop_strings):
            raise BadInputError(f"stop must hold strings that are not empty, not {self.stop!r}.")
        biases = self.logit_bias or {}
        require_few_biases(biases)
        if not all(isinstance(bias, int | float) and -100 <= bias <= 100 for bias in biases.values()):
            raise BadInputError("Each value of logit_bias must be a number between -100 and 100.")
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            raise BadInputError("structured_outputs must be a StructuredOutputsParams.")

    @property
    def stop_strings(self) -> tuple[str, ...]:
        if not self.stop:
            return ()
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)


class Sampling(Struct, frozen=True):
    """What the sampler needs, with every default filled in. As it stands, it is greedy."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logit_bias: dict[int, float] | None = None
    masked: bool = False  # A grammar says which tokens may come.

    @property
    def steered(self) -> bool:
        return self.masked or bool(self.logit_bias)

    @property
    def penalised(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0


class TokenScore(Struct, frozen=True, array_like=True):
    """Under the model's own distribution, before penalties and temperature."""

    logprob: float
    rank: int  # 1 for the likeliest
    likeliest: dict[int, float]  # tokens and their log-probabilities, best first

    def ranked(self, token: int) -> dict[int, tuple[float, int]]:
        """The log-probability and rank of the `token` that was scored, and then of the likeliest."""
        others = {other: (logprob, rank) for rank, (other, logprob) in enumerate(self.likeliest.items(), 1)}
        return {token: (self.logprob, self.rank)} | others
