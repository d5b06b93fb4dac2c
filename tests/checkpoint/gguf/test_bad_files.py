"""A bad file is refused from its header, with the cause."""

import random
import struct

import gguf
import numpy as np
import pytest

from snugllm import BadInputError
from snugllm.checkpoint.gguf.files import Folder
from snugllm.checkpoint.gguf.header import read_header
from snugllm.checkpoint.source import find_model
from snugllm.checkpoint.stored import StoredTensor
from snugllm.engine.startup.sequence import Startup
from snugllm.model.families import read_model
from snugllm.spec.options import Options
from tests.support.gguf_files import finish, save_gguf

HUGE = struct.pack("<Q", 2**62)


@pytest.fixture(autouse=True)
def no_weight_is_read(monkeypatch):
    monkeypatch.setattr(StoredTensor, "read", lambda tensor: pytest.fail(f"{tensor} was read"))


def assert_refused(model, cause):
    with pytest.raises(BadInputError, match=cause):
        Startup(model, Options(device="cpu", max_model_len=64)).review()


def overwritten(content, after, skipped, new):
    start = content.index(after) + len(after) + skipped
    return content[:start] + new + content[start + len(new) :]


def test_the_header_is_as_the_gguf_package_reads_it(converted):
    ours = read_header(Folder(converted.parent), converted.name)
    theirs = gguf.GGUFReader(converted)
    fields = {key: field.contents() for key, field in theirs.fields.items() if not key.startswith("GGUF.")}
    assert ours.metadata == {key: pytest.approx(value) for key, value in fields.items()}
    assert {name: (each.shape, each.offset, each.size) for name, each in ours.tensors.items()} == {
        each.name: (each.data.shape, each.data_offset, each.n_bytes) for each in theirs.tensors
    }


# After a vector's name come its number of dimensions, its length, its type and its offset.
DAMAGE = {
    "is truncated: it has 0 bytes": lambda content: b"",
    "truncated.*inside its header": lambda content: content[:2000],
    "truncated.*its tensors need": lambda content: content[:-100],
    "Git LFS pointer": lambda content: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "not GGUF.*<!DOCTYPE": lambda content: b"<!DOCTYPE html>",
    "version 1 of GGUF": lambda content: overwritten(content, b"GGUF", 0, b"\x01"),
    "big-endian": lambda content: overwritten(content, b"GGUF", 0, struct.pack(">I", 3)),
    "claims 4,611.* tensors": lambda content: overwritten(content, b"GGUF", 4, HUGE),
    "claims 4,611.* metadata keys": lambda content: overwritten(content, b"GGUF", 12, HUGE),
    "claims 4,611.* bytes": lambda content: overwritten(content, b"GGUF", 20, HUGE),
    "claim 4,611.* items": lambda content: overwritten(content, b"ggml.tokens", 8, HUGE),
    "value of the unknown type 99": lambda content: overwritten(content, b"block_count", 0, b"\x63"),
    "claims 200 dimensions": lambda content: overwritten(content, b"output_norm.weight", 0, b"\xc8"),
    r"shape \[0\]": lambda content: overwritten(content, b"output_norm.weight", 4, bytes(8)),
    r"shape \[60\], which Q4_K cannot": lambda content: overwritten(content, b"output_norm.weight", 12, b"\x0c"),
    "output_norm.weight .* unknown type 200": lambda content: overwritten(content, b"output_norm.weight", 12, b"\xc8"),
    "output_norm.weight .* of type I32": lambda content: overwritten(content, b"output_norm.weight", 12, b"\x1a"),
    "overlaps another": lambda content: overwritten(content, b"output_norm.weight", 16, bytes(8)),
    "tensor blk.0.attn_q.bias twice": lambda content: content.replace(b"blk.1.attn_q.bias", b"blk.0.attn_q.bias"),
    "key llama.embedding_length is missing": lambda content: content.replace(b"embedding_length", b"embedding_lenght"),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_file_is_refused(converted, tmp_path, cause):
    (tmp_path / "model.gguf").write_bytes(DAMAGE[cause](converted.read_bytes()))
    assert_refused(tmp_path / "model.gguf", cause)


def test_any_damage_to_a_header_is_harmless_or_refused(converted, tmp_path):
    content = converted.read_bytes()
    places = [
        *range(content.index(b"tokenizer.ggml")),
        *range(content.index(b"output.weight"), content.index(b"rope_freqs")),
    ]
    draw = random.Random(0)
    refused = 0
    for place in draw.sample(places, 300):
        (tmp_path / "model.gguf").write_bytes(content[:place] + draw.randbytes(1) + content[place + 1 :])
        try:
            source = find_model(str(tmp_path / "model.gguf"))
            assert read_model(source.config(None)).layers
            assert source.model.tensors
        except BadInputError:
            refused += 1
    assert refused > 200


def with_tensor(name, *shape):
    return lambda _, tensors: tensors.update({name: np.ones(shape, np.float32)})


EDITS = {
    "architecture mamba .*llama": lambda writer, _: writer.add_string("general.architecture", "mamba"),
    "4,000,000,000 layers": lambda writer, _: writer.add_block_count(4_000_000_000),
    "0 attention heads": lambda writer, _: writer.add_head_count(0),
    r"head_count cannot be \[6, 3\]": lambda writer, _: writer.add_head_count([6, 3]),
    r"attn_k.*metadata calls for \[30\]": lambda writer, _: writer.add_head_count_kv(3),
    "alignment is 48": lambda writer, _: writer.add_uint32("general.alignment", 48),
    "both directions": lambda writer, _: writer.add_causal_attention(False),
    "rotated weights": lambda writer, _: writer.add_uint32("prism.hadamard.version", 1),
    "two kinds of rotary scaling": lambda writer, _: writer.add_rope_scaling_factor(4.0),
    "sliding-window attention": lambda writer, _: writer.add_sliding_window(16),
    "needs 5 divisors": with_tensor("rope_freqs.weight", 4),
    "tensor position_embd.weight, for which": with_tensor("position_embd.weight", 4, 60),
    "tensor blk.0.attn_sinks.weight, for which": with_tensor("blk.0.attn_sinks.weight", 6),
    "tensor blk.0.ffn_up.scale, for which": with_tensor("blk.0.ffn_up.scale", 1),
    "tensor blk.2.attn_norm.weight, for which": with_tensor("blk.2.attn_norm.weight", 60),
    "tensor blk.0.attn_q.weight, for which": with_tensor("blk.0.attn_qkv.weight", 100, 60),
    "tensor blk.0.ffn_up_exps.weight, for which": with_tensor("blk.0.ffn_up_exps.weight", 2, 4, 60),
    "q_norm.weight, for which": with_tensor("blk.0.attn_q_norm.weight", 10),
    "input_layernorm.bias, for which": with_tensor("blk.0.attn_norm.bias", 60),
    "needs the tensor model.layers.1.mlp.up_proj.weight": lambda _, tensors: tensors.pop("blk.1.ffn_up.weight"),
    "no token_embd.weight": lambda _, tensors: tensors.pop("token_embd.weight"),
    "400 tokens, and embeddings for 9": lambda _, tensors: tensors.update(
        {name: tensors[name][:9] for name in ("token_embd.weight", "output.weight")}
    ),
}


@pytest.mark.parametrize("cause", EDITS)
def test_a_model_that_would_not_run_as_meant_is_refused(original, tmp_path, cause):
    assert_refused(save_gguf(original, tmp_path / "model.gguf", edit=EDITS[cause]), cause)


@pytest.mark.parametrize(
    ("architecture", "kind", "cause"),
    [
        ("clip", "mmproj", "mmproj"),
        ("clip", "model", "mmproj"),
        ("llama", "adapter", "LoRA"),
        ("", "imatrix", "imatrix"),
    ],
)
def test_what_goes_with_a_model_is_no_model(tmp_path, architecture, kind, cause):
    writer = gguf.GGUFWriter(tmp_path / "file.gguf", architecture)
    writer.add_type(kind)
    writer.add_tensor("some.weight", np.ones(4, np.float32))
    assert_refused(finish(writer), f"{cause}.*no model")


def test_parts_must_all_be_there_and_belong_together(original, tmp_path):
    first = save_gguf(original, tmp_path / "model.gguf", part_tensors=15)
    _, second, third = sorted(tmp_path.iterdir())
    other = save_gguf(original, tmp_path / "other" / "model.gguf", part_tensors=16)
    other.with_name(third.name).replace(third)
    assert_refused(first, "do not belong together")
    third.replace(second)
    assert_refused(first, f"missing 1 of the model's 3 parts, first {third.name}")
    third.write_bytes(second.read_bytes())
    assert_refused(first, f"{second.name} is part 3 of 3")
    assert_refused(first.rename(tmp_path / "renamed.gguf"), "part 1 of 3, which its name does not say")


@pytest.mark.parametrize("name", ["model.gguf", "absent/folder/model.gguf", "./model.gguf"])
def test_a_file_that_is_not_there_is_not_looked_for_on_the_hub(name):
    assert_refused(name, "There is no file")
