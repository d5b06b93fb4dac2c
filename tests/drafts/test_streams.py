"""The families with several residual streams draft as transformers' layers would.

transformers has the whole MTP layer only for Qwen. For the others, its decoder layer gets the input that vLLM gives it.
"""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import linear, rms_norm

from snugllm import LLM, SamplingParams
from tests.support import newest
from tests.support.checkpoints import changed
from tests.support.drafters import FEW_WORDS, LIMITS, drafting, first_drafts, noting_drafts, save_pair
from tests.support.parity import generate, random_prompts

VOCAB = 211
GLM_TEXT = "model.language_model."


def load(folder):
    model_type = json.loads((folder / "config.json").read_bytes())["model_type"]
    return newest.model_class(model_type).from_pretrained(folder, experts_implementation="eager")


class Passing(torch.nn.Module):
    def __init__(self, *_, **__):
        super().__init__()

    def forward(self, x, **_):
        return x


class Reference:
    """A model of one layer has the drafter's weights. `join` replaces its input."""

    def __init__(self, folder):
        self.weights = load_file(folder / "model.safetensors")
        self.model = load(folder)
        self.eps = self.model.config.get_text_config().rms_norm_eps
        own = {name: tensor for name, tensor in self.weights.items() if not re.search(r"layers\.\d|mtp\.", name)}
        for start, new_start in self.names:
            own |= {new_start + n.removeprefix(start): t for n, t in self.weights.items() if n.startswith(start)}
        changed(self.family, num_hidden_layers=1, **self.layer).save_pretrained(folder / "one")
        save_file({name: tensor.clone() for name, tensor in own.items()}, folder / "one" / "model.safetensors")
        self.drafter = load(folder / "one")

    def norm(self, name, x):
        return rms_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], self.eps)

    def state_maker(self, model):
        return model.get_decoder().layers[-1]

    def run(self, model, tokens):
        """Return the states and the likeliest next token."""
        states = []
        with self.state_maker(model).register_forward_hook(lambda _, __, result: states.append(result)):
            logits = model(torch.tensor([tokens]), use_cache=False).logits
        return states[0], int(logits[0, -1].argmax())

    @torch.no_grad()
    def drafts(self, context, count):
        states, _ = self.run(self.model, context[:-1])
        tokens = context[1:]
        for _ in range(count):
            joined = self.join(self.model.get_input_embeddings()(torch.tensor([tokens])), states)
            with self.drafter.get_decoder().layers[0].register_forward_pre_hook(lambda *_, x=joined: (x,)):
                own_states, token = self.run(self.drafter, tokens)
            states = torch.cat([states, own_states[:, -1:]], dim=1)
            tokens = [*tokens, token]
        return tokens[-count:]


class DeepseekV4(Reference):
    family = "deepseek_v4"
    layer = {"layer_types": ["sliding_attention"], "mlp_layer_types": ["moe"]}  # noqa: RUF012
    names = (("mtp.0.", "model.layers.0."), ("mtp.0.hc_head_", "model.hc_head.hc_"), ("mtp.0.norm.", "model.norm."))

    def join(self, embeddings, states):
        embeddings[:, 0] = 0
        from_token = linear(self.norm("mtp.0.enorm", embeddings), self.weights["mtp.0.e_proj.weight"])
        return linear(self.norm("mtp.0.hnorm", states), self.weights["mtp.0.h_proj.weight"]) + from_token[:, :, None]


class Glm5Next(Reference):
    family = "glm5_next"
    layer = {"layer_types": ["indexed_attention"], "indexer_types": ["full"], "mlp_layer_types": ["sparse"]}  # noqa: RUF012
    name = f"{GLM_TEXT}layers.3."
    names = ((name, f"{GLM_TEXT}layers.0."), (f"{name}shared_head.", GLM_TEXT))

    def __init__(self, folder):
        """A single stream, to which each result is just added, is the plain residual."""
        super().__init__(folder)
        layer = self.drafter.get_decoder().layers[0]
        for mixer in (layer.attn_hc, layer.ffn_hc):
            mixer.forward = lambda x: (torch.ones(1), torch.ones(1, 1), x[:, :, 0])

    def state_maker(self, model):
        return model.get_decoder().norm

    def join(self, embeddings, states):
        embeddings[:, 0] = 0
        both = torch.cat([self.norm(f"{self.name}enorm", embeddings), self.norm(f"{self.name}hnorm", states)], dim=-1)
        return linear(both, self.weights[f"{self.name}eh_proj.weight"])[:, :, None]


class Qwen4(Reference):
    family = "qwen4_exp"
    layer = {"layer_types": ["indexed_attention"], "ple_layer_ids": []}  # noqa: RUF012
    names = (("mtp.layers.", "model.layers."), ("mtp.hyper", "model.hyper"))

    def join(self, embeddings, states):
        from transformers.modeling_layers import MtpLayerHC

        norm = type(self.model.model.hyper_connection_mixer.hc_norm)
        layer = MtpLayerHC(self.model.config, Passing, norm, Passing, layer_idx=0)
        names = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
        names |= {"e_proj": "fc_embedding", "h_proj": "fc_hidden"}
        layer.load_state_dict({f"{own}.weight": self.weights[f"mtp.{name}.weight"] for own, name in names.items()})
        return layer(embeddings, states, None, None, None, None)


@pytest.mark.parametrize("kind", [DeepseekV4, Glm5Next, Qwen4], ids=lambda kind: kind.family)
def test_drafts_are_those_of_transformers_layers(tmp_path, kind):
    """The last context goes on from a cached prefix."""
    drafter = save_pair("mtp", kind.family, tmp_path, VOCAB) | {"num_speculative_tokens": 6}
    reference = kind(tmp_path)
    *short, stem, tail = random_prompts([2, 7, 60, 9], vocab_size=200)
    with drafting(tmp_path, drafter, device="cpu") as llm:
        for context in (*short, stem, stem[:49] + tail):
            assert first_drafts(llm, context) == reference.drafts(context, 6)
        assert llm.counters.cached_tokens == 48


@pytest.mark.parametrize("method", ["ngram", "mtp"])
@pytest.mark.parametrize("family", newest.SMALL)
def test_fifteen_drafts_change_no_answer_and_depend_on_the_context_alone(tmp_path, family, method):
    """Rejected drafts reach past the ends of groups and pages, and every ring wraps around."""
    changes = {"index_share_for_mtp_iteration": True} if family == "glm5_next" else {}
    drafter = save_pair(method, family, tmp_path, **changes) | {"num_speculative_tokens": 15}
    prompts = random_prompts([3, 50], FEW_WORDS)
    params = SamplingParams(temperature=2, seed=0, max_tokens=45, ignore_eos=True)
    with LLM(tmp_path, device="cpu", **LIMITS) as plain:
        expected = generate(plain, prompts, params)
    with drafting(tmp_path, drafter, counts=[15, 15, 0], device="cpu", enable_prefix_caching=False) as llm:
        with noting_drafts(llm) as rows:
            assert generate(llm, prompts, params) == expected
        assert llm.counters.accepted_tokens > 0
        far_from_the_end = [row for row in rows if row[1] < len(prompts[row[0]]) + 28]
        for request, length, drafts in far_from_the_end[-2:]:
            assert first_drafts(llm, (prompts[request] + expected[request])[:length]) == drafts
