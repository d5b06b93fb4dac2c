"""Kimi-K3's half a million tensors, at a small width, load within the memory that the plan has for that."""

import json
import math
import re
import subprocess
import sys
from collections import defaultdict

import pytest

from tests.support import kimi_k3
from tests.support.checkpoints import changed

_LOAD = """
import json, resource, sys
from snugllm import LLM
with LLM(sys.argv[1], device="cpu", skip_tokenizer_init=True, max_model_len=64, max_num_seqs=1) as llm:
    print(json.dumps([1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, dict(llm.plan.device.items)]))
"""


def save_zeros(config, folder):
    """Write a shard for each layer, with holes for its weights, and return the number of tensors."""
    shards = defaultdict(dict)
    for name, shape in kimi_k3.shapes(config).items():
        shard = shards[f"model-{''.join(re.findall(r'layers.([0-9]+)', name))}.safetensors"]
        if re.search(kimi_k3.EXPERT_MATRICES, name):
            shard[f"{name}_packed"] = ("U8", 1, (shape[0], shape[1] // 2))
            shard[f"{name}_scale"] = ("U8", 1, (shape[0], shape[1] // 32))
        else:
            shard[name] = ("BF16", 2, shape)
    for file, tensors in shards.items():
        header = {}
        end = 0
        for name, (dtype, itemsize, shape) in tensors.items():
            start, end = end, end + itemsize * math.prod(shape)
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        with (folder / file).open("wb") as shard:
            shard.write(len(text).to_bytes(8, "little") + text)
            shard.truncate(shard.tell() + end)
    index = {name: file for file, tensors in shards.items() for name in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}, indent=2))
    config.save_pretrained(folder)
    return len(index)


@pytest.mark.matrix
def test_they_load_within_the_plan(tmp_path):
    sizes = {"num_experts": 896, "routed_expert_hidden_size": 32, "moe_intermediate_size": 32}
    layers = kimi_k3.linear_attention(93, heads=5, head_dim=12)
    config = changed("kimi_k3", **sizes, **layers, dtype="bfloat16", quantization_config=kimi_k3.MXFP4)
    assert save_zeros(config, tmp_path) == 497_052  # The published index has 168 more, of the vision tower.
    output = subprocess.run([sys.executable, "-c", _LOAD, tmp_path], stdout=subprocess.PIPE, check=True).stdout
    peak, lines = json.loads(output)
    print(peak, lines)
    server = 2**30  # `LLM` starts none, so its part of the allowance must not be needed.
    assert peak <= sum(lines.values()) - server
