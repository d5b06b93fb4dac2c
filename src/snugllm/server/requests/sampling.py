"""Each field of SamplingParams is a field of every generating request, under the same name and with the same type."""

from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, Field, StrictInt, create_model

from snugllm.server.limits import LONGEST_STOP, MOST_STOP_TOKENS, MOST_STOPS
from snugllm.server.requests.fields import Fields
from snugllm.spec.sampling import MOST_ALLOWED_TOKENS, MOST_BAD_WORDS, SamplingParams, require_few_biases

_OF_ROUTES = ("n", "logprobs", "prompt_logprobs", "structured_outputs")  # The APIs spell these in ways of their own.
_LEFT_OUT = (*_OF_ROUTES, "detokenize")  # A reply always has text.


def _as_list(stops: Any) -> Any:
    if isinstance(stops, str):
        return [stops] if stops else []
    return stops


def _counted(biases: Any) -> Any:
    """Count before the entries are checked, since each wrong one would get a complaint of its own."""
    if isinstance(biases, dict):
        require_few_biases(biases)
    return biases


_Stop = Annotated[str, Field(max_length=LONGEST_STOP)]
Stops = Annotated[list[_Stop], Field(fail_fast=True, max_length=MOST_STOPS), BeforeValidator(_as_list)]

if TYPE_CHECKING:
    _SameFields = Fields
else:
    _SameFields = create_model(
        "_SameFields",
        __base__=Fields,
        **{each.name: (each.type, each.default) for each in fields(SamplingParams) if each.name not in _LEFT_OUT},
    )


class SamplingFields(_SameFields):
    """A field is spelt again only if the server has more to do with it than to pass it on."""

    # Routes read these, so the type checker must see them.
    temperature: float | None = None
    top_p: float | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    thinking_token_budget: int | None = None
    truncate_prompt_tokens: int | None = None

    # The server limits these, and stops at their first wrong item.
    stop: Stops = Field(default_factory=list)
    stop_token_ids: Annotated[list[StrictInt], Field(fail_fast=True, max_length=MOST_STOP_TOKENS)] | None = None
    allowed_token_ids: Annotated[list[StrictInt], Field(fail_fast=True, max_length=MOST_ALLOWED_TOKENS)] | None = None
    bad_words: Annotated[list[str], Field(fail_fast=True, max_length=MOST_BAD_WORDS)] | None = None
    logit_bias: Annotated[dict[int, float], BeforeValidator(_counted)] | None = None
