"""These functions read a foreign flag's value as an option's. The tables of flags name them."""

import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from snugllm.spec.errors import BadInputError
from snugllm.spec.sizes import parse_count
from snugllm.text.dialects.syntaxes import reasoning_syntax, tool_syntax

SWITCH_VALUE = re.compile(r"true|false|on|off|-?\d+", re.IGNORECASE)

_DTYPES = {"half": "float16", "fp16": "float16", "bf16": "bfloat16", "float": "float32", "fp32": "float32"}
_ROLES = {"kv_producer": "prefill", "kv_consumer": "decode", "kv_both": "both"}
_OTHER_FORMATS = ("bitsandbytes", "pt", "mistral", "sharded_state", "tensorizer")


class NoEffectError(Exception):
    """The value is a preference that Snug can do without. The message says why."""


def count(text: str) -> int:
    try:
        return parse_count(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a whole number.") from None


def number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a number.") from None


def top_k(text: str) -> int:
    """llama.cpp takes 0.0 for 0, and scripts have that."""
    return count(text.partition(".")[0])


def port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise ValueError(f"{text!r} is not a number from 0 to 65535.")
    return int(text)


def switch(text: str) -> bool:
    return text.lower() not in ("false", "off", "0")


def off_switch(text: str) -> bool:
    return not switch(text)


def several(text: str) -> bool:
    """Read what is a switch in vLLM, and a number of ranks in SGLang."""
    return switch(text) if text.lower() in ("true", "false") else count(text) > 1


def device(text: str) -> str:
    if text not in ("auto", "cpu", "cuda"):
        raise NoEffectError("Snug takes the first GPU that it finds")
    return text


def dtype(text: str) -> str:
    return _DTYPES.get(text.lower(), text.lower())


def cache_dtype(text: str) -> str:
    if dtype(text) in ("bfloat16", "float16"):
        raise NoEffectError("an unquantised KV cache takes the type of --dtype")
    if text.lower() not in ("auto", "fp8", "fp8_e4m3"):
        raise ValueError(f"Snug has no {text} KV cache. Give Snug --kv-cache-dtype fp8, which is e4m3, or auto.")
    return "auto" if text.lower() == "auto" else "fp8"


def quantization(text: str) -> str:
    if text.lower() != "fp8":
        raise ValueError(
            f"the checkpoint is not in that format, and Snug does not quantise to {text}, only to fp8. "
            "Name one that is, or remove the flag."
        )
    return "fp8"


def backend(text: str) -> str:
    """Even Triton gives auto: an option is binding, and this is a preference."""
    if not text.lower().startswith(("auto", "triton")):
        raise NoEffectError(f"Snug chooses the attention for each case, be it {text} or another")
    return "auto"


def load_format(text: str) -> str:
    if text in _OTHER_FORMATS:
        raise ValueError(f"Snug reads no {text} checkpoints. Remove it, and name one in safetensors or GGUF.")
    if text not in ("auto", "dummy"):
        raise NoEffectError("Snug reads safetensors and GGUF with its own loader")
    return text


def template(text: str) -> str:
    is_name = re.fullmatch(r"[\w.-]+", text) and not text.endswith((".jinja", ".j2")) and not Path(text).is_file()
    if is_name or text.endswith(".json"):
        raise NoEffectError("Snug has no named or JSON templates and uses the model's own, so prompts may differ")
    return text


def _parser(look_up: Callable[[str], object], text: str) -> str:
    try:
        look_up(text)
    except BadInputError:
        raise NoEffectError(f"Snug has no {text} parser, and goes by the chat template") from None
    return text


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its value is not JSON ({error}). Did a shell remove its quotes?") from error
    if not isinstance(value, dict):
        raise ValueError("its value is not a JSON object.")
    return value


def kv_role(text: str) -> str:
    role = str(json_object(text).get("kv_role", "kv_both"))
    if role not in _ROLES:
        raise ValueError(f"its kv_role is none of {', '.join(_ROLES)}.")
    return _ROLES[role]


def first_of_list(text: str) -> str:
    """llama.cpp lists several keys between commas."""
    return text.partition(",")[0].strip()


def names(text: str) -> str | list[str]:
    return [name.strip() for name in text.split(",")] if "," in text else text


def layers(text: str) -> int:
    return sys.maxsize if text == "all" else count(text)


def llama_device(text: str) -> str:
    if text != "none":
        raise NoEffectError("Snug takes the first GPU that it finds")
    return "cpu"


def llama_drafter(text: str) -> str:
    return "ngram" if text.startswith("ngram") else text.removeprefix("draft-")


def llama_template(text: str) -> str:
    try:
        return template(text)
    except NoEffectError:
        raise ValueError("Snug has no named templates. Remove it to use the model's own, or give a file.") from None


def reasoning_format(text: str) -> str:
    if text != "none":
        raise ValueError("Snug gives the reasoning either apart from the answer or in it. Remove it, or make it none.")
    return text


def thinking_budget(text: str) -> dict[str, bool]:
    if count(text):
        raise ValueError("Snug takes a budget only from a request. Remove it, and send thinking_token_budget.")
    return {"enable_thinking": False}


READERS: dict[str, Callable[[str], Any]] = {
    "text": str,
    "tool_parser": lambda text: _parser(tool_syntax, text),
    "reasoning_parser": lambda text: _parser(reasoning_syntax, text),
    "rope_scaling": lambda text: {"rope_scaling": json_object(text)},
    "rope_theta": lambda text: {"rope_theta": number(text)},
    "count": count,
    "number": number,
    "top_k": top_k,
    "port": port,
    "switch": switch,
    "off_switch": off_switch,
    "several": several,
    "json_object": json_object,
    "kv_role": kv_role,
    "device": device,
    "dtype": dtype,
    "cache_dtype": cache_dtype,
    "quantization": quantization,
    "backend": backend,
    "load_format": load_format,
    "template": template,
    "first_of_list": first_of_list,
    "names": names,
    "layers": layers,
    "llama_template": llama_template,
    "llama_device": llama_device,
    "llama_drafter": llama_drafter,
    "reasoning_format": reasoning_format,
    "thinking_budget": thinking_budget,
}
