"""Winners are stored by `Launch.key`, which holds names. This gives the key of today for one of an earlier release.

Whoever renames a kernel that has `choices`, or one of its constants, or gives it another tensor, adds a line here.
"""

import re

_RENAMED_KERNELS = {
    "dense_product": "dense_gemm",
    "dense_vector": "dense_gemv",
    "expert_product": "expert_gemm",
    "gated_vector": "gate_up_gemv",
    "summed_vectors": "down_gemv",
}

_ADDED_TYPES = {"dense_product": "float32"}
"""These kernels, by their old names, have taken one more tensor."""

_RENAMED_CONSTANTS = {
    "expanded_attention": {"GRANULE": "RAGGED_MULTIPLE"},
    "prefill_attention": {"GRANULE": "RAGGED_MULTIPLE"},
}
"""Constants are listed under their kernel's name of today."""

_SPLIT_OFF = {"absorbed_attention[any]": "absorbed_attention[<= 4]"}
"""These launches have given some of their steps to another."""


def current_key(stored: str) -> str:
    """Return the key that the same launch has today. A key of today is returned as it is."""
    kernel, bracket, rest = stored.partition("[")
    if kernel in _ADDED_TYPES:
        rest = rest.replace("LAYOUT=", f"{_ADDED_TYPES[kernel]}, LAYOUT=")
    kernel = _RENAMED_KERNELS.get(kernel, kernel)
    for old, new in _RENAMED_CONSTANTS.get(kernel, {}).items():
        rest = re.sub(rf"\b{old}=", f"{new}=", rest)
    rest = re.sub(r"\bint32, ", "", rest)  # Keys once had the types of tables too.
    return kernel + bracket + rest


def current_keys(stored: str) -> list[str]:
    """Return the keys of today's launches that do the work of one of an earlier release, and none for one of today."""
    key = current_key(stored)
    if key == stored:
        return []
    return [key, *(key.replace(whole, part) for whole, part in _SPLIT_OFF.items() if key.startswith(whole))]
