"""llama.cpp's own converter and quantiser, from the folders that LLAMA_CPP_SOURCE and LLAMA_CPP_BIN name."""

import json
import os
import subprocess
import sys
from pathlib import Path

import gguf
import pytest

SOURCE = os.environ.get("LLAMA_CPP_SOURCE")
BIN = os.environ.get("LLAMA_CPP_BIN")

needed = pytest.mark.skipif(not (SOURCE and BIN), reason="needs LLAMA_CPP_SOURCE and LLAMA_CPP_BIN")

# The converter knows only published tokenisers, so it is told to write none. It brings a gguf package of its own.
_CONVERT = """
import sys
sys.path[:0] = [sys.argv[1] + "/gguf-py", sys.argv.pop(1)]
import convert_hf_to_gguf
from conversion import base, deepseek, gemma, glm, gpt_oss, kimi_k3
for model in (
    base.TextModel,
    deepseek.DeepseekV32Model,
    gemma.Gemma4Model,
    glm.Glm5NextModel,
    glm.GlmMoeDsaModel,
    gpt_oss.GptOssModel,
    kimi_k3.KimiK3Model,
):
    model.set_vocab = lambda self: self.gguf_writer.add_tokenizer_model("none")
convert_hf_to_gguf.main()
"""


def convert(folder, path, *flags):
    config = json.loads((folder / "config.json").read_text())
    vocab_size = config.get("text_config", config)["vocab_size"]
    if "dsa_config" in config.get("text_config", {}):  # The converter knows Kimi-K3.1 only by this name.
        (folder / "config.json").write_text(json.dumps(config | {"architectures": ["KimiK31ForConditionalGeneration"]}))
    tokeniser = folder / "tokenizer.json"  # by which it counts Gemma's embeddings
    tokeniser.write_text(json.dumps({"model": {"vocab": list(range(vocab_size))}, "added_tokens": []}))
    command = [sys.executable, "-c", _CONVERT, SOURCE, folder, "--outfile", path, "--outtype", "f32", *flags]
    subprocess.run(command, check=True)
    tokeniser.unlink()
    return path


def quantise(file, kind):
    path = file.with_stem(f"{file.stem}-{kind}")
    subprocess.run([Path(BIN) / "llama-quantize", file, path, kind, "1"], check=True)
    return path


def split(file, tensors):
    """Return the first of a file's parts, which have this many tensors each."""
    stem = file.with_name(f"{file.stem}-split")
    subprocess.run([Path(BIN) / "llama-gguf-split", "--split-max-tensors", str(tensors), file, stem], check=True)
    return min(file.parent.glob(f"{stem.name}-*.gguf"))


def read_tensors(file):
    """Return a file's weights in float32, and its integers as they are."""
    return {each.name: _decoded(each) for each in gguf.GGUFReader(file).tensors}


def _decoded(tensor):
    is_integer = tensor.tensor_type == gguf.GGMLQuantizationType.I32
    return tensor.data if is_integer else gguf.dequantize(tensor.data, tensor.tensor_type)
