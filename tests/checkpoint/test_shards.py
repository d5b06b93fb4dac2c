"""Listing a checkpoint's tensors."""

import numpy as np
from safetensors.numpy import save_file

from snugllm.checkpoint import shards
from snugllm.checkpoint.source import find_model


def test_a_single_files_header_is_read_once_for_its_names_and_its_tensors(tmp_path, monkeypatch):
    save_file({"weight": np.arange(6, dtype=np.uint8).reshape(2, 3)}, tmp_path / "model.safetensors")
    opened = []
    safe_open = shards.safe_open

    def counted(path, *args, **kwargs):
        opened.append(path.name)
        return safe_open(path, *args, **kwargs)

    monkeypatch.setattr(shards, "safe_open", counted)
    source = find_model(str(tmp_path))
    assert list(shards.tensor_names(source)) == ["weight"]
    assert shards.list_tensors(source)["weight"].read().tolist() == [0, 1, 2, 3, 4, 5]
    assert opened == ["model.safetensors"]


def test_a_model_that_is_opened_again_is_read_again(tmp_path):
    for name in ("first", "second"):
        save_file({name: np.zeros(1)}, tmp_path / "model.safetensors")
        assert list(shards.list_tensors(find_model(str(tmp_path)))) == [name]
