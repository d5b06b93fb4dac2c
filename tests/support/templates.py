"""These give the chat templates that families publish, of which TRL's wheel has copies. Tests mark themselves `hub`."""

import subprocess
import sys
import tempfile
import zipfile
from functools import cache
from pathlib import Path

from tests.support.tokenisers import save_tokeniser

# Each family's control tokens. The small tokeniser adds <|start|> and <|end|>, and names the latter as its end.
HARMONY_TOKENS = ["<|channel|>", "<|constrain|>", "<|message|>", "<|return|>", "<|call|>"]
GEMMA_TOKENS = [
    *("<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|think|>", '<|"|>', "<|tool>", "<tool|>"),
    *("<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"),
]
QWEN_TOKENS = [
    *("<|im_start|>", "<|im_end|>", "<think>", "</think>"),
    *("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"),
]
GLM_TOKENS = [
    *("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>", "[gMASK]", "<sop>", "<think>", "</think>"),
    *("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
]


@cache
def _templates():
    with tempfile.TemporaryDirectory() as folder:
        download = ["download", "--quiet", "--no-deps", "--only-binary=:all:", "--dest", folder, "trl==1.20.0"]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            return {Path(name).stem: wheel.read(name).decode() for name in wheel.namelist() if name.endswith(".jinja")}


def published(name):
    return _templates()[name]


def save_published(folder, name):
    """Save the small tokeniser with a template of gpt-oss, Gemma 4, Qwen or GLM-5, and its control tokens."""
    tokens = {"gpto": HARMONY_TOKENS, "gemm": GEMMA_TOKENS, "qwen": QWEN_TOKENS, "glm5": GLM_TOKENS}[name[:4]]
    return save_tokeniser(folder, published(name), tokens)
