"""This builds a real model that plays a part, so that an agent can be taken through a task without a large one.

It is a Llama of one layer, whose only head repeats the token that stood `DISTANCE` places earlier. Its chat template
renders the conversation, chooses the next line of the part, and puts that line at this distance from the prompt's end.
"""

import json
from pydoc_data.topics import topics

import torch
from safetensors.torch import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

DISTANCE = 384
_START = "<|start|>"
_END = "<|end|>"
_VOCAB = 4096
_HEAD = 64
_THETA = 10000.0

_CONVERSATION = """
{%- if tools %}<|start|>tools {{ tools | tojson }}<|end|>{% endif %}
{%- for message in messages %}<|start|>{{ message.role }} {{ message.content }}
    {%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|end|>
{%- endfor %}
{%- set history = messages | map(attribute='content') | join %}
{%- set results = messages | selectattr('role', 'eq', 'tool') | list | length %}
{%- if not add_generation_prompt %}"""


def call(name, **arguments):
    """Return a line that calls a tool, in Hermes's syntax."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def save_actor(folder, part, context):
    """`part` has pairs of a cue and a line. The model says the first line whose cue holds.

    A cue is an expression in Jinja. It may use `history`, which is all the messages' text, and the count of `results`.
    """
    tokenizer = _train_tokeniser()
    tokenizer.save(str(folder / "tokenizer.json"))
    branches = [f"{{% elif {cue} %}}{_prompting(tokenizer, line)}" for cue, line in part]
    (folder / "chat_template.jinja").write_text("".join([_CONVERSATION, *branches, "{% endif %}"]))
    save_file({f"{name}.weight": weight.clone() for name, weight in _weights().items()}, folder / "model.safetensors")
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": 3 * _HEAD,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": _HEAD,
        "vocab_size": _VOCAB,
        "max_position_embeddings": context,
        "rope_theta": _THETA,
        "rms_norm_eps": 1e-6,
        "hidden_act": "silu",
        "tie_word_embeddings": False,
        "torch_dtype": "float32",
        "eos_token_id": tokenizer.token_to_id(_END),
    }
    (folder / "config.json").write_text(json.dumps(config))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def _train_tokeniser():
    """Python's own manual is English enough that prompts have about their usual length."""
    markers = [AddedToken(marker, normalized=False) for marker in ("<tool_call>", "</tool_call>")]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=_VOCAB - len(markers),
        special_tokens=[_START, _END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(topics.values(), trainer)
    tokenizer.add_tokens(markers)
    return tokenizer


def _prompting(tokenizer, line):
    """Return the end of a template that has the model say `line`, and then end its turn."""
    padding = DISTANCE - 1 - len(tokenizer.encode(line).ids)
    assert padding > 0, f"This is too long to repeat: {line}"
    return f"{{{{ {json.dumps(line)} ~ '{_END}' * {padding} ~ '{_START}' }}}}"


def _weights():
    """The hidden state has three thirds: this token's code, the code that the head fetched, and a constant."""
    own, fetched, constant = (slice(third * _HEAD, (third + 1) * _HEAD) for third in range(3))
    hidden = 3 * _HEAD
    codes = torch.randn(_VOCAB, _HEAD, generator=torch.Generator().manual_seed(0)).sign()
    embedding, unembedding = torch.zeros(2, _VOCAB, hidden)
    embedding[:, own] = codes
    embedding[:, constant] = 2**0.5  # so that the norm changes nothing
    unembedding[:, fetched] = 4 * codes

    # Queries and keys are constants, which the rotary embedding aligns at just one distance.
    angles = (DISTANCE - 1) * _THETA ** (-torch.arange(0, _HEAD, 2) / _HEAD)
    query, key, value = torch.zeros(3, _HEAD, hidden)
    query[:, -1] = 12 * torch.cat([angles.cos(), -angles.sin()])
    key[: _HEAD // 2, -1] = 12
    value[:, own] = torch.eye(_HEAD)
    output = torch.zeros(hidden, _HEAD)
    output[fetched] = torch.eye(_HEAD)
    layer = {
        "input_layernorm": torch.ones(hidden),
        "self_attn.q_proj": query,
        "self_attn.k_proj": key,
        "self_attn.v_proj": value,
        "self_attn.o_proj": output,
        "post_attention_layernorm": torch.ones(hidden),
        "mlp.gate_proj": torch.zeros(32, hidden),
        "mlp.up_proj": torch.zeros(32, hidden),
        "mlp.down_proj": torch.zeros(hidden, 32),
    }
    ends = {"model.embed_tokens": embedding, "model.norm": torch.ones(hidden), "lm_head": unembedding}
    return ends | {f"model.layers.0.{name}": weight for name, weight in layer.items()}
