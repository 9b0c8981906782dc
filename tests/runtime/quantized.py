"""Quantised checkpoints, each written and read back by its format's makers."""

import json
import shutil
from pathlib import Path

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from .recorded.record import GPTQ

RECORDED = Path(__file__).parent / "recorded" / "matrices.safetensors"
# compressed-tensors' format, its preset, and changes to that for matrices this small.
COMPRESSED = {
    "w4a16": ("pack-quantized", "W4A16", {"group_size": 64}),
    "w4a16-asymmetric": ("pack-quantized", "W4A16_ASYM", {"group_size": 32}),
    "w3a16": ("pack-quantized", "W3A16", {"group_size": 32}),
    "w8a16": ("pack-quantized", "W8A16", {"strategy": "channel", "group_size": None}),
    "w8a8": ("int-quantized", "W8A8", {}),
    "w8a8-asymmetric": ("int-quantized", "W8A8", {"symmetric": False}),
    "fp8-tensor": ("float-quantized", "FP8", {}),
    "fp8-channel": ("float-quantized", "FP8_DYNAMIC", {}),
    "fp8-short-blocks": ("float-quantized", "FP8_BLOCK", {"block_structure": [96, 96]}),
    "nvfp4": ("nvfp4-pack-quantized", "NVFP4A16", {}),
    "mxfp4": ("mxfp4-pack-quantized", "MXFP4A16", {}),
    "mxfp8": ("mxfp8-quantized", "MXFP8A16", {}),
}
CASES = (*COMPRESSED, "fp8-blocks", "awq", *GPTQ)


def scheme_of(case, targets=("Linear",)):
    _, preset, changes = COMPRESSED[case]
    scheme = preset_name_to_scheme(preset, list(targets))
    scheme.weights = type(scheme.weights)(**scheme.weights.model_dump() | changes)
    return scheme


def config_of(case):
    if case in COMPRESSED:
        groups, kind = {"group_0": scheme_of(case)}, COMPRESSED[case][0]
        config = QuantizationConfig(config_groups=groups, format=kind, quantization_status="compressed")
        return config.model_dump() | {"ignore": ["lm_head"]}
    if case == "fp8-blocks":
        return FineGrainedFP8Config(weight_block_size=[32, 32]).to_dict()
    if case == "awq":
        return {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "GEMM"}
    return {
        "quant_method": "gptq",
        **dict(zip(("bits", "group_size", "sym", "desc_act"), GPTQ[case], strict=True)),
    }


def _blocks(weight, rows, columns):
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % columns, 0, -len(weight) % rows))
    return padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))


def _compressed(case, weight):
    scheme, (rows, columns) = scheme_of(case), weight.shape
    args, state = scheme.weights, {"weight": weight}
    block = args.block_structure or (rows if args.strategy == "tensor" else 1, args.group_size or columns)
    low, high = (bound(_blocks(weight, *block), (1, 3)) for bound in (torch.amin, torch.amax))
    if args.strategy == "tensor":
        low, high = low[0], high[0]
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    scale, zero = calculate_qparams(low, high, args, state.get("weight_global_scale"))
    compressor = BaseCompressor.get_value_from_registry(COMPRESSED[case][0])
    parts = compressor.compress(state | {"weight_scale": scale, "weight_zero_point": zero}, scheme)
    return parts, compressor.decompress(parts, scheme)["weight"]


def quantize(case, weight):
    """A matrix's stored tensors, and the values that the makers read from them. None leaves it plain.

    AWQ and GPTQ have their own recorded numbers, and a digest in place of the values.
    """
    if case in COMPRESSED:
        return _compressed(case, weight.bfloat16())
    if case == "fp8-blocks":
        scales = _blocks(weight, 32, 32).abs().amax((1, 3)) / 448
        codes = (_blocks(weight, 32, 32) / scales[:, None, :, None]).view_as(weight).to(torch.float8_e4m3fn)
        parts = {"weight": codes, "weight_scale_inv": scales}
        return parts, Fp8Dequantize(None).convert(dict(parts))["weight"]
    if sorted(weight.shape) != [64, 128]:
        return None
    with safe_open(RECORDED, "pt") as file:
        key = f"{case}.{len(weight)}"
        names = [name for name in list(file.keys()) if name.startswith(f"{key}.")]
        return {name.rpartition(".")[2]: file.get_tensor(name) for name in names}, file.metadata()[key]


def rewrite(source, folder, tensors, **config):
    """A copy of a model with other tensors. They are dealt out to two files, which parts each matrix."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*"))
    files = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(sorted(tensors))}
    for file in set(files.values()):
        own = {name: tensors[name].detach().contiguous().clone() for name in files if files[name] == file}
        save_file(own, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | config))
    return folder


def make_quantized(source, folder, case, config=None):
    """Quantise a model's projections, and store the rest in f16. `case` may be a function of their names.

    Returns what the makers read for each of them.
    """
    tensors, expected = {}, {}
    for name, weight in load_file(source / "model.safetensors").items():
        is_projection = weight.dim() == 2 and name.endswith("proj.weight")
        if found := is_projection and quantize(case(name) if callable(case) else case, weight):
            tensors |= {name.removesuffix("weight") + part: one for part, one in found[0].items()}
            expected[name] = found[1]
        else:
            tensors[name] = weight.half()
    rewrite(source, folder, tensors, quantization_config=config or config_of(case))
    return expected
