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
        _fields_ = STRUCTURES["add_rms_norm"]._fields_[:-1]

    monkeypatch.setitem(STRUCTURES, "add_rms_norm", Shorter)
    with pytest.raises(BadInputError, match=r"96 bytes of arguments for add_rms_norm.* passes 88\. Install"):
        native.library.__wrapped__()


@pytest.mark.parametrize("sizes", [{"tokens": 1}, {"tokens": 1, "wide": 2}, {"tokens": 1, "width": 2, "heads": 3}])
def test_a_missing_or_unknown_field_is_refused(sizes):
    with pytest.raises(TypeError, match="takes out, gate_up, tokens, width, activation"):
        native.call("gated_activation", out=torch.empty(1, 2), gate_up=torch.ones(1, 4), activation=SILU, **sizes)
