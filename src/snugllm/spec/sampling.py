"""These settings say how a request's tokens are sampled, and when its answer stops."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Annotated, Any, ClassVar, Self, TypeAlias, get_args, get_origin

from msgspec import Struct

from snugllm.spec.errors import BadInputError
from snugllm.spec.neutral import Neutral, TakesNeutral
from snugllm.spec.options import option

MOST_LOGPROBS = 20
MOST_BIASES = 1024
MOST_CHOICES = 128
MOST_BAD_WORDS = 1024
LONGEST_BAD_WORD = 128
MOST_ALLOWED_TOKENS = 2**19

_COLDEST = 1e-5  # A lower temperature is greedy.


@dataclass(frozen=True)
class _Range:
    """A numeric field of `SamplingParams` has one in its annotation. The bounds keep the logits finite in float32."""

    least: float
    most: float
    whole: bool = False

    def check(self, name: str, value: Any) -> None:
        is_number = isinstance(value, Integral if self.whole else Real) and not isinstance(value, bool)
        if not is_number:
            noun = "a whole number" if self.whole else "a number"
            raise BadInputError(f"{name} must be {noun}, not {value!r}.")
        if not self.least <= value <= self.most:
            raise BadInputError(f"{name} must be between {self.least:g} and {self.most:g}, not {value}.")


_Share: TypeAlias = Annotated[float | None, _Range(0, 1)]
_Penalty: TypeAlias = Annotated[float | None, _Range(-2, 2)]
_LogprobCount: TypeAlias = Annotated[int | None, _Range(0, MOST_LOGPROBS, whole=True)]


def require_few_biases(biases: Mapping[Any, Any]) -> None:
    if len(biases) > MOST_BIASES:
        raise BadInputError(f"logit_bias may have {MOST_BIASES} tokens, not {len(biases)}.")


def _check_bad_words(words: Sequence[str]) -> None:
    if isinstance(words, str) or len(words) > MOST_BAD_WORDS:
        raise BadInputError(f"bad_words must be a list of up to {MOST_BAD_WORDS:,} strings.")
    if not all(isinstance(word, str) and word.strip() and len(word) <= LONGEST_BAD_WORD for word in words):
        raise BadInputError(
            f"Each of bad_words must be a string of up to {LONGEST_BAD_WORD} characters, and not blank."
        )


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams(metaclass=TakesNeutral):
    """This says what form the answer must have, after any reasoning. Give exactly one of its fields."""

    NEUTRAL: ClassVar[Neutral] = {
        **dict.fromkeys(("disable_any_whitespace", "disable_additional_properties"), (False,)),
        **dict.fromkeys(("whitespace_pattern", "structural_tag"), ()),
    }

    json: Mapping[str, Any] | str | None = None  # a schema
    json_object: bool = False
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # in GBNF

    def __post_init__(self) -> None:
        given = [value for value in vars(self).values() if value is not None and value is not False]
        if len(given) != 1:
            raise BadInputError(
                "structured_outputs must have exactly one of json, json_object, regex, choice and grammar."
            )
        if not isinstance(self.grammar, str | None):
            raise BadInputError("grammar must be a string.")
        if self.choice is None:
            return
        if isinstance(self.choice, str) or not self.choice or not all(isinstance(text, str) for text in self.choice):
            raise BadInputError("choice must be a list of at least one string.")


@dataclass(kw_only=True)
class SamplingParams(metaclass=TakesNeutral):
    """These are a request's settings. One left as None comes from `generation_config.json`, or has no effect."""

    NEUTRAL: ClassVar[Neutral] = {
        "best_of": (1,),
        "use_beam_search": (False,),
        "length_penalty": (1,),
        "spaces_between_special_tokens": ...,  # Snug's text is what the tokeniser decodes.
        "logits_processors": ([],),
        "extra_args": ({},),
        "flat_logprobs": (False,),
        "skip_reading_prefix_cache": (False,),
        **dict.fromkeys(("guided_decoding", "logprob_token_ids", "repetition_detection", "trace_decode_token_ids"), ()),
        **dict.fromkeys(("output_kind", "stream_interval", "skip_clone"), ...),
    }

    n: Annotated[int, _Range(1, MOST_CHOICES, whole=True)] = 1  # answers to each prompt
    temperature: Annotated[float | None, _Range(0, 1000)] = option(None, "0 is greedy.")
    top_k: Annotated[int | None, _Range(-1, 2**63, whole=True)] = option(
        None, "Sample from this many of the likeliest tokens; 0 or -1 keeps all."
    )
    top_p: _Share = option(None, "Sample from the likeliest tokens that hold this share of the probability.")
    min_p: _Share = option(None, "Drop tokens less likely than this share of the likeliest.")
    repetition_penalty: Annotated[float | None, _Range(0.001, 1000)] = option(
        None, "Above 1, discourages tokens of the prompt and the answer."
    )
    presence_penalty: _Penalty = option(None, "Taken off the logit of each token that the answer has.")
    frequency_penalty: _Penalty = option(None, "Taken off a logit for each time the answer has the token.")
    seed: Annotated[int | None, _Range(-(2**63), 2**64 - 1, whole=True)] = None
    max_tokens: Annotated[int | None, _Range(1, 2**63, whole=True)] = option(
        None, "Longest answer; by default it may fill the context."
    )
    min_tokens: Annotated[int | None, _Range(0, 2**63 - 1, whole=True)] = option(
        None, "Nothing stops the answer before it has this many tokens."
    )
    thinking_token_budget: Annotated[int | None, _Range(-1, 2**63 - 1, whole=True)] = option(
        None, "Close the reasoning after this many tokens; -1 sets no limit."
    )
    # Keep only this many of the prompt's last tokens. -1 keeps as many as leave room for `max_tokens`.
    truncate_prompt_tokens: Annotated[int | None, _Range(-1, 2**63, whole=True)] = None
    stop: str | Sequence[str] | None = option(None, "Text that ends the answer, and is not part of it.")
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = option(False, "Go on past the end-of-sequence token.")
    skip_special_tokens: bool = True
    detokenize: bool = True  # Otherwise `LLM` gives token ids and no text.
    # Score each token of the answer, or of the prompt, and list this many of the likeliest beside it.
    logprobs: _LogprobCount = None
    prompt_logprobs: _LogprobCount = None
    logit_bias: Mapping[int, float] | None = None  # added to these tokens' logits
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None

    def __post_init__(self) -> None:
        for name, allowed in _RANGES.items():
            value = getattr(self, name)
            if value is not None:
                allowed.check(name, value)
        if not all(isinstance(text, str) and text for text in self.stop_strings):
            raise BadInputError(f"stop must hold strings that are not empty, not {self.stop!r}.")
        biases = self.logit_bias or {}
        require_few_biases(biases)
        if not all(isinstance(bias, int | float) and -100 <= bias <= 100 for bias in biases.values()):
            raise BadInputError("Each value of logit_bias must be a number between -100 and 100.")
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            raise BadInputError("structured_outputs must be a StructuredOutputsParams.")
        if self.min_tokens and self.max_tokens and self.min_tokens > self.max_tokens:
            raise BadInputError(f"min_tokens is {self.min_tokens}, which is more than max_tokens, {self.max_tokens}.")
        if self.truncate_prompt_tokens == 0:
            raise BadInputError("truncate_prompt_tokens must be -1, or at least 1.")
        if self.allowed_token_ids is not None and not 0 < len(self.allowed_token_ids) <= MOST_ALLOWED_TOKENS:
            raise BadInputError(f"allowed_token_ids must have from 1 to {MOST_ALLOWED_TOKENS:,} tokens.")
        if self.stop_strings and not self.detokenize:
            raise BadInputError("stop needs the answer's text. Leave out detokenize, or use stop_token_ids.")
        _check_bad_words(self.bad_words or ())

    def clone(self) -> Self:
        """Return a copy. That checks any field which has been set since."""
        return type(self)(**vars(self))

    @property
    def stop_strings(self) -> tuple[str, ...]:
        if not self.stop:
            return ()
        if isinstance(self.stop, str):
            return (self.stop,)
        return tuple(self.stop)


_RANGES: dict[str, _Range] = {
    field.name: get_args(field.type)[1] for field in fields(SamplingParams) if get_origin(field.type) is Annotated
}


class Sampling(Struct, frozen=True):
    """This is what the engine needs to sample for a request, with nothing left open. By default it is greedy."""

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
    masked: bool = False  # A grammar or a restriction says which tokens may come.

    @classmethod
    def of(cls, params: SamplingParams, vocab_size: int) -> Self:
        """Take the fields of the same names from a request's settings, as Python's own types of number."""
        given: dict[str, Any] = {"temperature": 1.0}
        for name, allowed in _RANGES.items():
            value = getattr(params, name)
            if name in cls.__struct_fields__ and value is not None:
                given[name] = int(value) if allowed.whole else float(value)
        if params.logit_bias:
            given["logit_bias"] = {int(token): float(bias) for token, bias in params.logit_bias.items()}

        top_k = given.get("top_k", 0)
        if given["temperature"] < _COLDEST or top_k == 1:
            given["temperature"] = 0.0
        if not 0 < top_k < vocab_size:
            given["top_k"] = 0
        return cls(**given)

    @property
    def has_mask_or_bias(self) -> bool:
        """Tell whether the request has a mask or a logit bias."""
        return self.masked or bool(self.logit_bias)

    @property
    def penalised(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0


class TokenScore(Struct, frozen=True, array_like=True):
    """A score says how likely a token was under the model's own distribution, before penalties and temperature."""

    logprob: float
    rank: int  # 1 for the likeliest
    likeliest: dict[int, float]  # tokens and their log-probabilities, best first

    def ranked(self, token: int) -> dict[int, tuple[float, int]]:
        """Return the log-probability and the rank of the `token` that was scored, and then those of the likeliest."""
        ranked = {token: (self.logprob, self.rank)}
        for rank, (other, logprob) in enumerate(self.likeliest.items(), start=1):
            ranked[other] = (logprob, rank)
        return ranked
