"""The flags with which SGLang and vLLM describe a drafter become one `--speculative-config`."""

from collections.abc import Mapping
from typing import Any

from snugllm.compat.values import NoEffectError
from snugllm.spec.errors import BadInputError
from snugllm.spec.speculation import MOST_DRAFTS, Speculation

OPTION = "speculative_config"


def speculative_config(given: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return the option, in which the drafter is optional, and the keys that it has no use for."""
    fields = dict(given)
    width = fields.pop("width", None)  # SGLang counts a row's first token with its drafts.
    drafts = fields.get("num_speculative_tokens")
    if drafts is None and isinstance(width, int):
        drafts = width - 1
    if isinstance(drafts, int):
        fields["num_speculative_tokens"] = min(drafts, MOST_DRAFTS)
    if isinstance(fields.get("method"), str):
        fields["method"] = _method(fields["method"].lower(), has_model=bool(fields.get("model")))
    known = {name: value for name, value in fields.items() if name in Speculation.__struct_fields__}
    try:
        Speculation.parse(known)
    except BadInputError as error:
        raise NoEffectError(str(error).rstrip(".")) from None
    return {**known, "optional": True}, [name for name in fields if name not in known]


def _method(name: str, *, has_model: bool) -> str:
    """To SGLang, EAGLE without a drafter's checkpoint is the model's own layer."""
    return "mtp" if name == "nextn" or (name == "eagle" and not has_model) else name
