"""The checkpoints and configs are made once, by the working tree's tests/support, and both sides read them."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tests.support.checkpoints import SMALL, save_random
from tests.support.real_sizes import REAL_SIZE, save_real_size
from tests.support.writers import PATCHING_WRITERS, WRITERS, quantise

# Quantisers need wider matrices than the small families have.
_WIDER = {"hidden_size": 256, "intermediate_size": 160, "moe_intermediate_size": 128, "num_hidden_layers": 2}
_WIDER_MLA = {
    "q_lora_rank": 128,
    "kv_lora_rank": 256,
    "qk_nope_head_dim": 20,
    "v_head_dim": 44,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
}


def small_checkpoints(cache: Path) -> dict[str, Path]:
    """Return a checkpoint of each family, and then one of each format."""
    folders = {}
    for family, config in SMALL.items():
        folders[family] = _once(cache / family, partial(save_random, config, dtype=torch.bfloat16))

    small = SMALL["deepseek_v3"]
    wider = type(small)(**small.to_dict() | _WIDER | _WIDER_MLA)
    unquantised = _once(cache / "unquantised", partial(save_random, wider))
    # The writers that patch transformers go last, when it has nothing more to make.
    for name, writer in (WRITERS | PATCHING_WRITERS).items():
        folders[name] = _once(cache / name, partial(_save_quantised, unquantised, writer))
    return folders


def real_size_configs(cache: Path) -> dict[str, Path]:
    """Return folders that hold only a config, with a published model's width and depth."""
    return {name: _once(cache / name, partial(save_real_size, name)) for name in REAL_SIZE}


def _once(folder: Path, save: Callable[[Path], object]) -> Path:
    """Make the folder unless it exists. An interrupted run leaves no half of one under its name."""
    if not folder.exists():
        unfinished = folder.with_name(f"{folder.name}.unfinished")
        shutil.rmtree(unfinished, ignore_errors=True)
        save(unfinished)
        unfinished.rename(folder)
    return folder


def _save_quantised(source: Path, make_writer: Callable[[], Any], folder: Path) -> None:
    quantise(source, folder, make_writer(), twin=False)
