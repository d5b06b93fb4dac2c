"""The intake makes jobs of a request's bytes, within the limits. This work is done off the event loop."""

import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

from fastapi import HTTPException
from pydantic import ValidationError
from pydantic_core import from_json
from starlette.requests import ClientDisconnect

from snugllm.server import limits
from snugllm.server.requests.fields import Body, KvTransferParams
from snugllm.server.requests.generating import GeneratingBody
from snugllm.spec.errors import BadInputError, TooLongError, as_bad_input
from snugllm.spec.sampling import SamplingParams
from snugllm.text.frontend import Frontend, Prompt, is_constrained
from snugllm.text.generation import Generation
from snugllm.text.schemas import require_depth

Read = TypeVar("Read", bound=Body)
Asked = TypeVar("Asked", bound=GeneratingBody)
Item = TypeVar("Item")

# An escaped backslash and a whole pair of surrogates are matched too, so that no part of either passes for a half.
_ESCAPES = re.compile(
    rb"\\(?:\\|ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(?P<half>ud[89a-f][0-9a-f]{2}))", re.IGNORECASE
)


def parse_json(raw: bytes) -> Any:
    # The parser holds the interpreter's lock, and objects and arrays are what it is slow at.
    if raw.count(b"{") + raw.count(b"[") > limits.MOST_BRACKETS:
        raise BadInputError(f"The request has more than {limits.MOST_BRACKETS:,} opening brackets. Send less at once.")
    with suppress(ValueError):
        return from_json(raw, allow_inf_nan=False)
    with as_bad_input("The request is not valid JSON", ValueError):
        return from_json(_without_half_characters(raw), allow_inf_nan=False)


def _without_half_characters(raw: bytes) -> bytes:
    """Replace each lone surrogate. A client that cuts a text inside an emoji sends one in every later request."""
    return _ESCAPES.sub(lambda escape: rb"\ufffd" if escape["half"] else escape[0], raw)


def validate(fields: Any, kind: type[Read], model_names: Sequence[str]) -> Read:
    require_depth(fields, limits.DEEPEST_JSON, "The request's JSON")
    body = kind.model_validate(fields)
    require_served(body.model or model_names[0], model_names=model_names)
    return body


def require_served(asked: str, *, model_names: Sequence[str]) -> None:
    if asked not in model_names:
        raise HTTPException(404, f"The model {asked!r:.200} is not served here. Ask for {model_names[0]!r}.")


class Intake(Generic[Asked]):
    """An intake takes one generating request through two stages, `read` and then `start`."""

    body: Asked
    params: SamplingParams

    def __init__(self, frontend: Frontend, kind: type[Asked], model_names: Sequence[str]) -> None:
        self.transfer: KvTransferParams | None = None  # It is known even if the rest of the request is refused.
        self._frontend = frontend
        self._kind = kind
        self._model_names = model_names
        self._prompts: list[Prompt] = []
        self._abandoned = threading.Event()

    def read(self, raw: bytes) -> None:
        """Check the request's fields, and tokenise its prompts."""
        fields = parse_json(raw)
        if isinstance(fields, dict) and "kv_transfer_params" in fields:
            with suppress(ValidationError):  # The body's own check reports it.
                self.transfer = KvTransferParams.model_validate(fields["kv_transfer_params"])
        self.body = validate(fields, self._kind, self._model_names)
        self.params = self.body.sampling_params()
        try:
            self._prompts = list(self._while_wanted(self.body.encode_prompts(self._frontend)))
        except TooLongError as error:
            if not self.params.truncate_prompt_tokens:
                raise
            raise TooLongError(
                f"The prompt is too long to truncate. It may have {limits.MOST_TOKENISED:,} tokens more than this "
                f"model's maximum context length, which is {self._frontend.max_model_len} tokens."
            ) from error

    @property
    def needs_grammar(self) -> bool:
        return is_constrained(self._prompts[0], self.params)

    def start(self) -> list[Generation]:
        """Make the request's jobs."""
        generations: list[Generation] = []
        tokens = 0
        for answers in self._frontend.start_all(self._while_wanted(self._prompts), self.params, self.body.salt):
            generations += answers
            tokens += len(answers) * len(answers[0].job.prompt)
            self._require_within_limits(answers=len(generations), prompt_tokens=tokens)
        return generations

    def abandon(self) -> None:
        """End a stage that is under way, at its next prompt."""
        self._abandoned.set()

    def _while_wanted(self, items: Iterable[Item]) -> Iterator[Item]:
        for item in items:
            if self._abandoned.is_set():
                raise ClientDisconnect
            yield item

    def _require_within_limits(self, *, answers: int, prompt_tokens: int) -> None:
        if answers > limits.MOST_ANSWERS or prompt_tokens > limits.MOST_PROMPT_TOKENS:
            raise BadInputError(
                f"A request may ask for {limits.MOST_ANSWERS:,} answers, whose prompts have "
                f"{limits.MOST_PROMPT_TOKENS:,} tokens in all. Send fewer prompts at once, or lower n."
            )
        likeliest = self.params.prompt_logprobs
        if likeliest is not None and prompt_tokens * (1 + likeliest) > limits.MOST_PROMPT_SCORES:
            raise BadInputError(
                f"A request may ask for {limits.MOST_PROMPT_SCORES:,} log-probabilities of its prompts. "
                "Send fewer prompts at once, or list fewer of the likeliest tokens."
            )
