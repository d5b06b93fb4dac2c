"""The activations' definitions against transformers'. Other tests compare each backend with those definitions."""

import pytest
import torch
from transformers.activations import ACT2FN
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssConfig, GptOssExperts

from snugllm.kernels.activation import GatedActivation
from snugllm.spec.activation import GELU_TANH, SILU, Activation
from tests.support.operations import experts

ACTIVATIONS = pytest.mark.parametrize(("activation", "name"), [(SILU, "silu"), (GELU_TANH, "gelu_pytorch_tanh")])


@ACTIVATIONS
@pytest.mark.parametrize("backend", ["reference", "native"])
def test_a_dense_activation_is_that_of_transformers(activation, name, backend):
    gate = torch.cat([torch.linspace(-12, 12, 97), torch.tensor([-1e4, -200, 200, 1e4])])
    up = torch.linspace(-2, 3, len(gate))
    operation = GatedActivation(torch.cat([gate, up])[None], activation)
    out = operation.output()
    getattr(operation, backend)(out)
    torch.testing.assert_close(out[0], ACT2FN[name](gate) * up)


@pytest.mark.parametrize("backend", ["reference", "native"])
def test_the_clamped_swiglu_is_that_of_transformers(backend):
    values = torch.cat([torch.linspace(-12, 12, 25), torch.tensor([-1e4, 1e4])])
    pairs = torch.cartesian_prod(values, values)
    theirs = GptOssExperts(GptOssConfig(hidden_size=1, intermediate_size=1))
    activation = Activation("clamped_swiglu", slope=theirs.alpha, limit=theirs.limit)
    operation = GatedActivation(pairs, activation)
    out = operation.output()
    getattr(operation, backend)(out)
    torch.testing.assert_close(out, theirs._apply_gate(pairs))


@ACTIVATIONS
def test_experts_apply_their_activation(activation, name):
    torch.manual_seed(0)
    operation = experts(torch.float32, tokens=3, count=1, top_k=1, hidden=20, width=12, function=activation)
    gate, up = (operation.x @ operation.gate_up.values[0].T).chunk(2, dim=1)
    expected = (ACT2FN[name](gate) * up) @ operation.down.values[0].T * operation.routing.weights
    out = operation.output()
    operation.reference(out)
    torch.testing.assert_close(out, expected)
