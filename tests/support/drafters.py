"""Random checkpoints of drafters, in the layouts in which they are published, and ways to steer an engine's drafts."""

import json
import re
import zlib
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from snugllm import LLM, SamplingParams
from snugllm.scheduler.drafting import DraftPolicy
from tests.support.checkpoints import REAL_WIDTH, changed, save_random
from tests.support.parity import generate

FEW_WORDS = 3
"""With a vocabulary this small, a random drafter is often right."""

LIMITS = {"max_num_batched_tokens": 32, "max_num_seqs": 4, "max_model_len": 256, "skip_tokenizer_init": True}


class _InTurn(DraftPolicy):
    def __init__(self, limits, counts):
        super().__init__(limits)
        self._counts = cycle(counts)

    def choose(self, decodes):
        wanted = next(self._counts)
        rows = decodes.rows
        return max(drafts for drafts, most_rows in self._most_rows.items() if drafts <= wanted and rows <= most_rows)


def draft_in_turn(scheduler, limits, counts=None):
    """Take each number of drafts in turn, whatever it gains. By default most steps have the most."""
    most = limits.drafts
    scheduler.draft_policy = _InTurn(limits, counts or [most, most, 1, most, 0, most, 2])


def drafting(folder, drafter, load=LLM, counts=None, **options):
    llm = load(folder, speculative_config=drafter, **LIMITS | options)
    draft_in_turn(llm.engine.scheduler, llm.plan.limits, counts)
    return llm


@contextmanager
def noting_drafts(llm):
    """Give a list that gets each row with drafts: its request, the length of its context, and the drafts."""
    runner = llm.engine.runner
    slots = runner.program.slots
    start = runner.start
    rows = []

    def start_and_note(step):
        start(step)
        if llm.plan.gpu:
            torch.cuda.synchronize()
        for row, span in enumerate(step.spans if step.drafts else ()):
            rows.append((span.request_id, int(slots.lengths[span.slot]) + 1, slots.drafts[row, : step.drafts].tolist()))

    with mock.patch.object(runner, "start", start_and_note):
        yield rows


def first_drafts(llm, context):
    """Return the drafts after a context, all of which but its last token is a prompt."""
    most = llm.plan.limits.drafts
    draft_in_turn(llm.engine.scheduler, llm.plan.limits, [most, 0, 0, 0, 0])
    params = SamplingParams(temperature=0, logit_bias={context[-1]: 100}, max_tokens=most + 2, ignore_eos=True)
    with noting_drafts(llm) as rows:
        generate(llm, [context[:-1]], params)
    _, length, drafts = rows[0]
    assert length == len(context)
    return drafts


def assert_both_at_every_position(counters):
    """Assert that each position of a row accepted some drafts, and fewer than the position before it."""
    accepted = [counters.drafted_rows, *counters.accepted_by_position]
    assert accepted == sorted(set(accepted), reverse=True)
    assert accepted[-1] > 0


def drawn(name, shape):
    """Return weights that depend on their name alone. Each product keeps its input's scale."""
    values = torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)).float()
    if len(shape) > 1:
        return values * (1 if "embed" in name else shape[-1] ** -0.5)
    return 0.3 * values + ("norm" in name)


def _save(folder, config, shapes, **tensors):
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: drawn(name, shape) for name, shape in shapes.items()} | tensors, folder / "model.safetensors")
    return str(folder)


def _like(weights, pattern, start):
    """Return the shapes of the tensors whose names begin with a pattern, by names that have another start."""
    return {re.sub(pattern, start, name): tensor.shape for name, tensor in weights.items() if re.match(pattern, name)}


def _deepseek_v4_mtp(config, weights):
    """Its attention has only a window, as the first layer's does, and its experts are routed as the last layer's."""
    hidden = config["hidden_size"]
    config["num_nextn_predict_layers"] = 1
    return {
        **_like(weights, r"model\.layers\.0\.(?!ffn\.)", "mtp.0."),
        **_like(weights, r"model\.layers\.2\.ffn\.", "mtp.0.ffn."),
        **_like(weights, r"model\.hc_head\.hc_", "mtp.0.hc_head_"),
        **{f"mtp.0.{name}.weight": (hidden,) for name in ("enorm", "hnorm", "norm")},
        **{f"mtp.0.{name}.weight": (hidden, hidden) for name in ("e_proj", "h_proj")},
    }


def _glm5_next_mtp(config, weights):
    """It is a sparse layer with an indexer, and has one residual."""
    text = config["text_config"]
    hidden = text["hidden_size"]
    layer = f"model.language_model.layers.{text['num_hidden_layers']}."
    text["num_nextn_predict_layers"] = 1
    return {
        **_like(weights, r"model\.language_model\.layers\.1\.(?!hc_)", layer),
        **{f"{layer}{name}.weight": (hidden,) for name in ("enorm", "hnorm", "shared_head.norm")},
        f"{layer}eh_proj.weight": (hidden, 2 * hidden),
    }


def _qwen4_mtp(config, weights):
    hidden = config["hidden_size"]
    config["mtp_num_hidden_layers"] = 1
    return {
        **_like(weights, r"model\.layers\.2\.", "mtp.layers.0."),
        **_like(weights, r"model\.hyper_connection_mixer\.", "mtp.hyper_connection_mixer."),
        "mtp.pre_fc_norm_embedding.weight": (hidden,),
        "mtp.pre_fc_norm_hidden.weight": (config["hc_count"] * hidden,),
        **{f"mtp.{name}.weight": (hidden, hidden) for name in ("fc_embedding", "fc_hidden")},
    }


_NEWEST_MTP = {"deepseek_v4": _deepseek_v4_mtp, "glm5_next": _glm5_next_mtp, "qwen4_exp_text": _qwen4_mtp}


def add_mtp(folder):
    """Give a checkpoint of DeepSeek, GLM or Qwen its layer for multi-token prediction."""
    config = json.loads((folder / "config.json").read_bytes())
    weights = load_file(folder / "model.safetensors")
    if config["model_type"] in _NEWEST_MTP:
        _save(folder, config, _NEWEST_MTP[config["model_type"]](config, weights), **weights)
        return {"method": "mtp"}
    hidden = config["hidden_size"]
    if config["model_type"].startswith("qwen"):
        layer = "mtp.layers.0."
        norms = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]
        projection = "mtp.fc"
        config["mtp_num_hidden_layers"] = 1
    else:
        layer = f"model.layers.{config['num_hidden_layers']}."
        norms = [f"{layer}enorm", f"{layer}hnorm", f"{layer}shared_head.norm"]
        projection = f"{layer}eh_proj"
        config["num_nextn_predict_layers"] = 1
        weights[f"{layer}embed_tokens.weight"] = weights["model.embed_tokens.weight"].clone()
        weights[f"{layer}shared_head.head.weight"] = weights["lm_head.weight"].clone()
    shapes = {f"{name}.weight": (hidden,) for name in norms} | {f"{projection}.weight": (hidden, 2 * hidden)}
    has_experts = any(".experts." in name for name in weights)
    for name, tensor in weights.items():
        within = name.split(".", 3)[-1]
        is_dense = has_experts and within.startswith(("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"))
        if name.startswith("model.layers.") and not (is_dense or name.startswith(layer) or "linear_attn" in name):
            shapes[layer + within] = tensor.shape
    _save(folder, config, shapes, **weights)
    return {"method": "mtp"}


def _layer(name, config, *, inputs, qk_norm):
    hidden = config["hidden_size"]
    width = config["intermediate_size"]
    head_dim = config["head_dim"]
    queries = config["num_attention_heads"] * head_dim
    keys = config["num_key_value_heads"] * head_dim
    shapes = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, inputs),
        "self_attn.k_proj": (keys, inputs),
        "self_attn.v_proj": (keys, inputs),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (width, hidden),
        "mlp.up_proj": (width, hidden),
        "mlp.down_proj": (hidden, width),
    }
    if qk_norm:
        shapes |= {"self_attn.q_norm": (head_dim,), "self_attn.k_norm": (head_dim,)}
    return {f"{name}.{module}.weight": shape for module, shape in shapes.items()}


def _layers_config(target, model_type, layers, sizes):
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "vocab_size": target.vocab_size,
        "hidden_size": target.hidden_size,
        "intermediate_size": 37,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "head_dim": 14,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "rope_theta": 3000.0,
        "hidden_act": "silu",
        "tie_word_embeddings": False,
    } | sizes


def _as_speculators(method, layers, **fields):
    return {
        "speculators_model_type": method,
        "speculators_config": {
            "algorithm": method,
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "verifier": {"name_or_path": "the-model", "architectures": []},
        },
        "transformer_layer_config": layers,
        **fields,
    }


def _narrow_head(target, hidden):
    """Return the tensors of a head that lacks the second token, and every fifth after it."""
    is_kept = torch.arange(target.vocab_size) % 5 != 1
    tokens = is_kept.nonzero()[:, 0]
    head = drawn("lm_head.weight", (len(tokens), hidden))
    return {"d2t": tokens - torch.arange(len(tokens)), "t2d": is_kept, "lm_head.weight": head}


def save_eagle3(folder, target, taps=None, speculators=None, **sizes):
    """By default it is as SpecForge writes it. `speculators` has the further fields of that library's config."""
    layers = _layers_config(target, "llama", 1, sizes)
    hidden = layers["hidden_size"]
    head = _narrow_head(target, hidden)
    name = "midlayer" if speculators is None else "layers.0"
    shapes = _layer(name, layers, inputs=2 * hidden, qk_norm=False)
    shapes |= {f"{name}.hidden_norm.weight": (hidden,), "norm.weight": (hidden,)}
    shapes["fc.weight"] = (hidden, 3 * target.hidden_size)
    config = layers | {"architectures": ["LlamaForCausalLMEagle3"]}
    if taps:
        config["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": taps}
    if speculators is not None:
        config = _as_speculators("eagle3", layers, eagle_aux_hidden_state_layer_ids=taps, **speculators)
        config["target_hidden_size"] = target.hidden_size
        shapes["embed_tokens.weight"] = (target.vocab_size, hidden)
        if speculators.get("norm_before_fc"):
            shapes["input_norm.weight"] = (3 * target.hidden_size,)
        if speculators.get("fc_norm"):
            shapes |= {f"fc_norm.{index}.weight": (target.hidden_size,) for index in range(3)}
    config["draft_vocab_size"] = len(head["d2t"])
    return {"method": "eagle3", "model": _save(folder, config, shapes, **head)}


def save_dflash(folder, target, results_of, speculators=False, **sizes):
    """By default it is as its authors write it, with no embedding and no head."""
    layers = _layers_config(target, "qwen3", 2, sizes)
    hidden = layers["hidden_size"]
    shapes = {
        "fc.weight": (hidden, len(results_of) * hidden),
        "hidden_norm.weight": (hidden,),
        "norm.weight": (hidden,),
    }
    for index in range(2):
        shapes |= _layer(f"layers.{index}", layers, inputs=hidden, qk_norm=True)
    mask = {"mask_token_id": target.vocab_size - 1}
    head = {}
    config = layers | {"num_target_layers": target.num_hidden_layers}
    config["dflash_config"] = mask | {"target_layer_ids": results_of}
    if speculators:
        head = _narrow_head(target, hidden)
        taps = [layer + 1 for layer in results_of]
        config = _as_speculators("dflash", layers, aux_hidden_state_layer_ids=taps, **mask)
        config["draft_vocab_size"] = len(head["d2t"])
        shapes["embed_tokens.weight"] = (target.vocab_size, hidden)
    config |= {"architectures": ["DFlashDraftModel"], "block_size": 4}
    return {"method": "dflash", "model": _save(folder, config, shapes, **head)}


def save_pair(method, family, folder, vocab=FEW_WORDS, **changes):
    """Save a small model and its drafter, and return the drafter's option."""
    end = vocab - 1 if family == "qwen4_exp" else None  # Its n-grams need an end token.
    config = changed(family, vocab_size=vocab, pad_token_id=None, bos_token_id=None, eos_token_id=end, **changes)
    save_random(config, folder)
    if method == "mtp":
        return add_mtp(folder)
    if method == "eagle3":
        return save_eagle3(folder / "drafter", config, taps=[0, 1, 2])
    if method == "dflash":
        return save_dflash(folder / "drafter", config, results_of=[0, 1])
    return {"method": "ngram", "num_speculative_tokens": 3}


def save_real_width_pair(method, family, folder):
    """Describe a few layers of a model and a drafter for them, which are to be loaded with dummy weights."""
    config = REAL_WIDTH[family]
    config.save_pretrained(folder)
    sizes = {"intermediate_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128}
    if method == "eagle3":
        return save_eagle3(folder / "drafter", config, taps=[0, 1, 2], **sizes)
    if method == "dflash":
        return save_dflash(folder / "drafter", config, results_of=[0, 1], **sizes) | {"num_speculative_tokens": 7}
    return {"method": method}
