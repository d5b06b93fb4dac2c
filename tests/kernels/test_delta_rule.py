"""The delta rule's definition, against transformers, and its kernels at published sizes."""

import copy

import pytest
import torch
from transformers.models.kimi_linear import modeling_kimi_linear

from tests.support.gpus import H100
from tests.support.operations import TOLERANCE, TestLauncher, assert_agrees, planned_launcher
from tests.support.parity import relative_error
from tests.support.recurrent import KIMI_GATES, delta_rule

QWEN = {"key_heads": 16, "members": 2, "key_dim": 128, "value_dim": 128}
KIMI = {"key_heads": 6, "key_dim": 128, "value_dim": 128, **KIMI_GATES}


def convolved(convolution):
    """Return torch's own causal convolution of one prompt, as [1, tokens, heads, width]."""
    tokens, _, _, width = convolution.x.shape
    taps = convolution.taps.T[:, None]
    total = torch.conv1d(convolution.x.flatten(1).T, taps, padding=taps.shape[2] - 1, groups=len(taps))
    return torch.nn.functional.silu(total[:, :tokens].T).reshape(1, tokens, -1, width)


def test_a_decay_for_each_channel_is_kimis_in_transformers():
    torch.manual_seed(0)
    operation = delta_rule(torch.float32, [(0, 50)], key_heads=3, members=1, by_channel=True)
    steps = torch.nn.functional.softplus(operation.decays.flatten(1, 2) + operation.decay_bias.view(3, -1))
    read, state = modeling_kimi_linear.recurrent_kimi_delta_attention(
        *map(convolved, (operation.queries, operation.keys, operation.values)),
        g=(-operation.log_rates.exp()[:, None] * steps)[None],
        beta=operation.betas.flatten(1).sigmoid()[None],
        initial_state=None,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    normalised = torch.rms_norm(read[0], operation.gain.shape, operation.gain, operation.eps)
    out = operation.output()
    operation.reference(out)
    assert relative_error(out, normalised * torch.nn.functional.silu(operation.gates.flatten(1, 2))) < 1e-5
    assert relative_error(operation.states[0], state[0]) < 1e-5


def assert_padding_is_ignored(spans, launcher, dtype):
    operation = delta_rule(dtype, spans, key_heads=1, padding=3)
    twin = copy.deepcopy(operation)
    expected = twin.output()
    twin.reference(expected)
    assert relative_error(launcher.run(operation)[:-3], expected[:-3]) < TOLERANCE[dtype]
    assert relative_error(operation.states, twin.states) < TOLERANCE[dtype]
    assert torch.equal(operation.keys.rings, twin.keys.rings)


PADDED = pytest.mark.parametrize("spans", [[(4, 1)], [(4, 1), (7, 15)]], ids=["decode", "mixed"])


@pytest.mark.interpreter
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@PADDED
def test_padding_reaches_no_state(spans):
    assert_padding_is_ignored(spans, TestLauncher(lambda launch: next(iter(launch.tiles)), H100), torch.float32)


@pytest.mark.gpu
@PADDED
def test_padding_reaches_no_state_on_gpu(spans):
    with torch.device("cuda"):
        assert_padding_is_ignored(spans, planned_launcher(), torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [QWEN, KIMI], ids=["by-head", "by-channel"])
@pytest.mark.parametrize(
    "spans",
    [[(index, 1) for index in range(40)], [(5, 1)] * 20 + [(0, 2)] * 12 + [(3, 65, 64), (0, 700, 688)], [(64, 8192)]],
    ids=["decodes", "mixed", "long"],
)
def test_kernels_agree_at_real_size(sizes, spans, shared_memory):
    torch.manual_seed(0)
    with torch.device("cuda"):
        assert_agrees(delta_rule(torch.bfloat16, spans, **sizes), planned_launcher(shared_memory), torch.bfloat16)
