"""`--speculative-config` chooses a drafter. Its keys are vLLM's."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta, Struct

from snugllm.spec.errors import BadInputError, as_bad_input

MOST_DRAFTS = 15
LONGEST_LOOKUP = 32

METHODS = ("ngram", "mtp", "eagle3", "dflash", "none")
_NGRAM_NAMES = ("ngram", "[ngram]", "ngram_gpu")

_MatchLength = Annotated[int, Meta(ge=1, le=LONGEST_LOOKUP)]


class Speculation(Struct, frozen=True, forbid_unknown_fields=True):
    method: Literal["ngram", "mtp", "eagle3", "dflash", "none"] | None = None  # None leaves it to the `model`'s config.
    model: str | None = None  # the drafter's checkpoint
    revision: str | None = None  # of that
    num_speculative_tokens: Annotated[int, Meta(ge=1, le=MOST_DRAFTS)] | None = None  # the most drafts after a token
    prompt_lookup_min: _MatchLength | None = None
    prompt_lookup_max: _MatchLength | None = None
    optional: bool = False  # If so, a drafter that cannot be used is left out with a warning, and not refused.

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """Check the option's object. vLLM has further names for some methods, such as `deepseek_mtp`."""
        fields = {name: value for name, value in given.items() if value is not None}
        if fields.get("model") in _NGRAM_NAMES:
            fields["method"] = fields.pop("model")
        method = fields.get("method")
        if method in _NGRAM_NAMES:
            fields["method"] = "ngram"
        elif isinstance(method, str) and method.endswith("_mtp"):
            fields["method"] = "mtp"
        elif method is not None and method not in METHODS:
            raise _refusal(f"has the method {method!r:.80}, which Snug lacks. Use one of {', '.join(METHODS)}")
        unknown = fields.keys() - cls.__struct_fields__
        if unknown:
            raise _refusal(f"has no key {min(unknown)!r:.80}. Its keys are {', '.join(cls.__struct_fields__)}")
        with as_bad_input("--speculative-config is not valid", msgspec.ValidationError):
            parsed = msgspec.convert(fields, cls)
        parsed._check()
        return parsed

    def _check(self) -> None:
        if self.method is None and not self.model:
            raise _refusal(f"needs a method, which is one of {', '.join(METHODS)}")
        if self.method in ("eagle3", "dflash") and not self.model:
            raise _refusal(f"needs a model for {self.method}: the drafter's folder or Hugging Face id")
        if self.method == "ngram" and self.model:
            raise _refusal("has a model, and ngram takes none. Leave it out")
        if (self.prompt_lookup_min or 1) > (self.prompt_lookup_max or LONGEST_LOOKUP):
            raise _refusal("has a prompt_lookup_min above its prompt_lookup_max")


def _refusal(problem: str) -> BadInputError:
    return BadInputError(f"--speculative-config {problem}.")
