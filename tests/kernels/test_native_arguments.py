"""Python's structures and the library's must agree, and each field must be given."""

import ctypes

import pytest
import torch

from snugllm.kernels import native
from snugllm.kernels.native_arguments import STRUCTURES
from snugllm.spec.activation import SILU
from snugllm.spec.errors import BadInputError


def test_a_library_with_other_structures_is_refused(monkeypatch):
    class Shorter(ctypes.Structure):
        _fields_ = STRUCTURES["gated_activation"]._fields_[:-1]

    monkeypatch.setitem(STRUCTURES, "gated_activation", Shorter)
    with pytest.raises(BadInputError, match=r"104 bytes of arguments for gated_activation.* passes 72\. Install"):
        native.library.__wrapped__()


@pytest.mark.parametrize("sizes", [{"tokens": 1}, {"tokens": 1, "wide": 2}, {"tokens": 1, "width": 2, "heads": 3}])
def test_a_missing_or_unknown_field_is_refused(sizes):
    others = {"out": torch.empty(1, 2), "gate_up": torch.ones(1, 4), "weights": None, "weights_per_token": 0}
    with pytest.raises(TypeError, match="takes out, gate_up, weights, tokens, width, weights_per_token, activation"):
        native.call("gated_activation", activation=SILU, **others, **sizes)
