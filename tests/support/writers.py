"""This quantises a checkpoint with other people's writers, and decodes it again with their readers.

    python -m tests.support.writers SOURCE_FOLDER TARGET_FOLDER FORMAT...

Each format gets a folder of its own in the target.
"""

import json
import math
import re
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

MATRICES = r"(_proj\w*|\.w\d|put_linear)(\.weight)?$"


class Writer(NamedTuple):
    config: dict
    write: Callable  # a matrix's tensors by suffix, and what they decode to; or None for one that it cannot take
    exceptions: tuple = ()  # patterns of names, each with the writer that takes those matrices


def compressed_tensors(layout, **settings):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**settings))
    compressor = BaseCompressor.get_value_from_registry(layout)

    def write(weight):
        rows, columns = weight.shape
        block = settings.get("block_structure") or (1, settings.get("group_size", columns))
        if "group_size" in settings and columns % block[1]:
            return None
        low, high = (sign * _block_max(sign * weight, block) for sign in (-1, 1))
        if settings["strategy"] == "tensor":
            low, high = low.min(), high.max()
        scale, zero = calculate_qparams(low, high, scheme.weights)
        stored = compressor.compress({"weight": weight, "weight_scale": scale, "weight_zero_point": zero}, scheme)
        exact = dict(stored, weight_scale=stored["weight_scale"].float())
        return stored, compressor.decompress(exact, scheme)["weight"][:rows, :columns]

    config = QuantizationConfig(config_groups={"group_0": scheme}, format=layout, quantization_status="compressed")
    return Writer(config.model_dump(mode="json"), write)


def microscaled(preset, layout):
    """The library's own reader rounds to bfloat16, so this takes its steps in float32."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.mx_utils import decompress_mx_scale
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import dequantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    settings = scheme.weights
    compressor = BaseCompressor.get_value_from_registry(layout)

    def write(weight):
        if weight.shape[1] % settings.group_size:
            return None
        low, high = (sign * _block_max(sign * weight, (1, settings.group_size)) for sign in (-1, 1))
        given = {"weight": weight}
        if "NV" in preset:
            given["weight_global_scale"] = generate_gparam(low.min(), high.max())
        global_scale = given.get("weight_global_scale")
        given["weight_scale"], _ = calculate_qparams(low, high, settings, global_scale)
        stored = compressor.compress(given, scheme)

        scale = stored["weight_scale"] if "NV" in preset else decompress_mx_scale(stored["weight_scale"])
        values = (
            stored["weight"] if "weight" in stored else unpack_fp4_from_uint8(stored["weight_packed"], *weight.shape)
        )
        return stored, dequantize(values.float(), scale.float(), args=settings, global_scale=global_scale)

    config = QuantizationConfig(config_groups={"group_0": scheme}, format=layout, quantization_status="compressed")
    return Writer(config.model_dump(mode="json"), write)


def respelt(writer, change, config=None):
    """Store the same numbers another way. `change` alters a matrix's tensors in place."""

    def write(weight):
        written = writer.write(weight)
        if written:
            change(written[0])
        return written

    return Writer(config or writer.config, write)


def modelopt(algorithm):
    """ModelOpt stores the bytes that compressed-tensors does, under its own names and in its own shapes."""

    def change(stored):
        if "weight_packed" in stored:
            stored["weight"] = stored.pop("weight_packed")
        if "weight_global_scale" in stored:
            stored["weight_scale_2"] = 1 / stored.pop("weight_global_scale")[0]
        if algorithm == "FP8_PB_WO":
            stored["weight_scale"] = stored["weight_scale"][:, None, :, None]
        stored["input_scale"] = torch.tensor(0.5)

    alike = {"FP8": "fp8-tensor", "FP8_PER_CHANNEL_PER_TOKEN": "fp8-channel", "FP8_PB_WO": "fp8-ragged-block"}
    writer = WRITERS[alike.get(algorithm, algorithm.lower())]()
    return respelt(writer, change, {"quant_method": "modelopt", "quant_algo": algorithm})


def w4afp8():
    """SGLang's kernels take experts in two's complement, with the even column in a byte's low nibble."""
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    def change(stored):
        codes = unpack_from_int32(stored.pop("weight_packed"), 4, stored.pop("weight_shape"))
        stored["weight"] = codes[:, 0::2] & 15 | codes[:, 1::2] << 4
        stored["weight_scale_inv"] = stored.pop("weight_scale")

    experts = respelt(_int4(strategy="group", group_size=128), change)
    return Writer({"quant_method": "w4afp8"}, WRITERS["fp8-block"]().write, ((r"\.experts\.", experts),))


def transformers_fp8(**settings):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(**settings))

    def write(weight):
        stored = Fp8Quantize(quantizer).convert({"m.weight": [weight]})
        stored = {name.removeprefix("m."): tensor for name, tensor in stored.items()}
        if len(stored) == 1:
            return None
        return stored, Fp8Dequantize(quantizer)._dequantize_one(*stored.values(), output_dtype=torch.float32)

    return Writer(quantizer.quantization_config.to_dict(), write)


def auto_round(method, group, **config):
    """Importing it patches transformers, so tests run this in a process of its own."""
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    def write(weight):
        rows, columns = weight.shape
        size = columns if group == -1 else group
        if rows % 32 or columns % 32 or columns % size:
            return None
        low, high = (sign * _block_max(sign * weight.float(), (1, size)) for sign in (-1, 1))
        scales = ((high - low) / 15).to(torch.float8_e5m2).float() * 1.25  # Few bits, so that float16 decodes exactly.
        zeros = (-low / scales).round().clamp(1, 15)
        if config.get("sym"):
            zeros.fill_(8)
            scales = (torch.maximum(-low, high) / 7).to(torch.float8_e5m2).float() * 1.25
        linear = SimpleNamespace(weight=weight.float(), bias=None, in_features=columns, out_features=rows)
        if method == "awq":
            layer = WQLinear_GEMM.from_linear(linear, 4, size, scales=scales.T, zeros=zeros.T, device="cpu")
            return layer.state_dict(), dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, size).T
        kind = qlinear_torch if config.get("checkpoint_format") == "gptq_v2" else qlinear_torch_zp
        layer = kind.QuantLinear(4, size, columns, rows, bias=False)
        layer.device = "cpu"
        layer.pack(linear, scales, zeros, device="cpu")
        return {**layer.state_dict(), "g_idx": torch.arange(columns).int() // size}, layer(torch.eye(columns)).T

    return Writer({"quant_method": method, "bits": 4, "group_size": group, **config}, write)


def auto_round_own(packing, method, **config):
    """AutoRound's own method names one of the other layouts, and here gives the experts wider groups."""
    extra = {r".*\.experts\..*": {"group_size": 64}, "model.layers.1.mlp.gate": {"bits": 16}}
    own = {"quant_method": "auto-round", "packing_format": packing, "bits": 4, "group_size": 32, "extra_config": extra}
    exceptions = ((r"\.experts\.", auto_round(method, 64, **config)),)
    return Writer(own | {"sym": config.get("sym", False)}, auto_round(method, 32, **config).write, exceptions)


def _block_max(weight, block):
    return torch.nn.functional.max_pool2d(weight[None].float(), tuple(block), ceil_mode=True)[0].to(weight.dtype)


_fp8 = partial(compressed_tensors, "float-quantized", num_bits=8, type="float")
_int4 = partial(compressed_tensors, "pack-quantized", num_bits=4, type="int")
WRITERS = {
    "fp8-block": partial(transformers_fp8, weight_block_size=(128, 128)),
    "fp8-block-ue8m0": partial(transformers_fp8, weight_block_size=(32, 32), scale_fmt="ue8m0"),
    "fp8-ragged-block": partial(_fp8, strategy="block", block_structure=[128, 128]),
    "fp8-channel": partial(_fp8, strategy="channel"),
    "fp8-tensor": partial(_fp8, strategy="tensor"),
    "int4": partial(_int4, strategy="group", group_size=32),
    "int4-asymmetric": partial(_int4, strategy="group", group_size=32, symmetric=False),
    "int4-channel": partial(_int4, strategy="channel"),
    "mxfp4": partial(microscaled, "MXFP4A16", "mxfp4-pack-quantized"),
    "mxfp8": partial(microscaled, "MXFP8", "mxfp8-quantized"),
    "nvfp4": partial(microscaled, "NVFP4", "nvfp4-pack-quantized"),
    "w4afp8": w4afp8,
}
PATCHING_WRITERS = {
    "awq": partial(auto_round, "awq", 32, version="gemm", zero_point=True),
    "gptq": partial(auto_round, "gptq", 32, desc_act=False, sym=False),
    "gptq-v2-channel": partial(auto_round, "gptq", -1, desc_act=True, checkpoint_format="gptq_v2"),
    "gptq-symmetric": partial(auto_round, "gptq", 32, sym=True),
    "gptq-v2-symmetric": partial(auto_round, "gptq", 32, sym=True, checkpoint_format="gptq_v2"),
    "auto-round": partial(auto_round_own, "auto_round", "gptq", checkpoint_format="gptq_v2"),
    "auto-round-awq": partial(auto_round_own, "auto_round:auto_awq", "awq"),
    "auto-round-gptq": partial(auto_round_own, "auto_round:auto_gptq", "gptq"),
}


def quantise(source, target, writer, matrices=MATRICES, *, twin=True):
    """Write `target`, and in its folder `decoded` a twin that holds the same numbers unquantised."""
    stored = {}
    decoded = {}
    for shard in sorted(source.glob("*.safetensors")):
        for name, tensor in load_file(shard).items():
            own = next((other for pattern, other in writer.exceptions if re.search(pattern, name)), writer)
            written = _write(own, tensor) if re.search(matrices, name) else None
            parts, plain = written or ({"weight": tensor}, tensor)
            stem = name.removesuffix("weight")
            stored |= {name + s[6:] if s.startswith("weight") else stem + s: part for s, part in parts.items()}
            decoded[name] = (plain.float() if plain.is_floating_point() else plain) if twin else None
    _save(source, target, stored, quantization_config=writer.config)
    if twin:
        _save(source, target / "decoded", decoded)
    return target


def in_gpt_oss_mxfp4(source, target):
    """Do the same for gpt-oss, whose experts become random blocks. The twin has what transformers decodes them to."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    generator = torch.Generator().manual_seed(0)
    decoded = load_file(source / "model.safetensors")
    stored = dict(decoded)
    for name in [name for name in stored if re.search(r"experts\.\w+_proj$", name)]:
        experts, columns, rows = stored.pop(name).shape
        groups = (experts, rows, columns // 32)
        exponent = 127 - round(math.log2(3 * columns**0.5))  # Random nibbles have a deviation of about 3.
        blocks = torch.randint(256, (*groups, 16), dtype=torch.uint8, generator=generator)
        scales = torch.randint(exponent - 1, exponent + 2, groups, dtype=torch.uint8, generator=generator)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        decoded[name] = convert_moe_packed_tensors(blocks, scales, dtype=decoded[name].dtype)
    _save(source, target, stored, quantization_config={"quant_method": "mxfp4"})
    _save(source, target / "decoded", decoded)
    return target


def _save(source, folder, tensors, **changes):
    """Write a copy of a checkpoint with other tensors, and with some fields of its config changed."""
    config = json.loads((source / "config.json").read_text())
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    (folder / "config.json").write_text(json.dumps(config | changes))
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")


def _write(writer, tensor):
    if tensor.dim() == 2:
        return writer.write(tensor)
    entries = [writer.write(entry) for entry in tensor]
    if None in entries:
        return None
    parts, plain = zip(*entries, strict=True)
    return {suffix: torch.stack([each[suffix] for each in parts]) for suffix in parts[0]}, torch.stack(plain)


if __name__ == "__main__":
    original, parent = map(Path, sys.argv[1:3])
    small = sum(shard.stat().st_size for shard in original.glob("*.safetensors")) < 2**28
    for key in sys.argv[3:]:
        quantise(original, parent / key, (WRITERS | PATCHING_WRITERS)[key](), twin=small)
