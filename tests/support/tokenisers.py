"""This small tokeniser needs no download, and has the markers of every family."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from snugllm.checkpoint.source import find_model
from snugllm.spec.options import Options
from snugllm.text.dialects.markup import THINK_TAGS
from snugllm.text.dialects.syntaxes import TOOL_SYNTAXES
from snugllm.text.frontend import Frontend
from tests.support.checkpoints import SMALL, save_random

THINK, THINK_END = THINK_TAGS.markers
VOCAB = 400
END = "<|end|>"
MARKERS = [THINK, THINK_END, *dict.fromkeys(marker for each in TOOL_SYNTAXES.values() for marker in each.markers)]

MINIMAX_MARKERS = [THINK, THINK_END, "<minimax:tool_call>", "</minimax:tool_call>"]  # Its other tags are plain text.

# In the manner of Qwen3's.
TEMPLATE = """
{%- if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>{% endif %}
{%- for message in messages %}<|start|>{{ message.role }}\n
    {%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
    {{- ' ' + message.content }}
    {%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant
    {%- if enable_thinking is defined %}{{ '<think>' if enable_thinking else '<think></think>' }}{% endif %}
{%- endif %}"""

# In the manner of MiniMax-M2's, which shows only the first system message and always opens the reasoning.
MINIMAX_TEMPLATE = r"""
{%- if messages[0].role == 'system' %}{{ '<|start|>system\n' + messages[0].content }}<|end|>{% endif %}
{%- if tools %}{{ tools | tojson }}{% endif %}
{%- for message in messages %}
    {%- if message.role == 'user' %}{{ '<|start|>user\n' + message.content }}<|end|>
    {%- elif message.role == 'tool' %}<response>{{ message.content }}</response>
    {%- elif message.role == 'assistant' %}{{ '<|start|>ai\n' }}
        {%- if message.reasoning_content %}{{ '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}{% endif %}
        {{- message.content }}
        {%- for call in message.tool_calls or [] %}
            {{- '\n<minimax:tool_call>' if loop.first }}{{ '\n<invoke name="' + call.function.name + '">\n' }}
            {%- for key, value in call.function.arguments.items() %}
                {{- '<parameter name="' + key + '">' + (value if value is string else value | tojson) }}
                {{- '</parameter>\n' }}
            {%- endfor %}</invoke>{{ '\n</minimax:tool_call>' if loop.last }}
        {%- endfor %}<|end|>
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start|>ai\n<think>\n' }}{% endif %}"""

_CORPUS = ['{"name": "find_train", "arguments": {"to": "Oslo", "seats": 2}}\n</a>\n\nthe answer is true, or null']


def save_tokeniser(folder, template=TEMPLATE, markers=MARKERS):
    """Save the tokeniser. As in real ones, some markers are special tokens and some are only added."""
    raw = Tokenizer(models.BPE())
    raw.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    raw.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=320, initial_alphabet=alphabet, show_progress=False)
    raw.train_from_iterator(_CORPUS, trainer)
    raw.add_special_tokens(["<|start|>", END, *markers[::2]])
    raw.add_tokens([AddedToken(marker, special=False) for marker in markers[1::2]])
    PreTrainedTokenizerFast(tokenizer_object=raw, eos_token=END, chat_template=template).save_pretrained(folder)
    if not (folder / "config.json").exists():
        (folder / "config.json").write_text(json.dumps({}))
    return folder


def frontend_of(folder, **options):
    return Frontend(find_model(str(folder)), Options(**options), 100_000, VOCAB)


def save_talker(folder):
    """Save a small model with random weights and this tokeniser."""
    config = SMALL["qwen3_moe"]
    config = type(config).from_dict(config.to_dict() | {"vocab_size": VOCAB})
    return save_tokeniser(save_random(config, folder))
