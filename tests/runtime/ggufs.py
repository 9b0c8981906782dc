"""GGUF files of tiny checkpoints, written by the gguf package. test_llama_cpp.py has the real converter's."""

import json
import math
import re
import shutil

import gguf
import numpy as np
import torch
from safetensors.torch import load_file

from flodl_deploy.config import Cluster
from flodl_deploy.supply.models.describer import described
from flodl_deploy.supply.models.gguf.local import open_file
from flodl_deploy.supply.models.source import Source
from flodl_modules.module_utils.model.precision import parse_precision
from flodl_runtime.stage.engine import load_stage

from .tiny import CHAT_TEMPLATE, SPECIAL

TOKENS = torch.randint(3, 259, (20,), generator=torch.Generator().manual_seed(0)).tolist()
TYPES = gguf.GGMLQuantizationType
_ARCHITECTURES = {"mixtral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}
_PAIRED = ("llama", "granite", "granitemoe")
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention.scale": "attention_multiplier",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.sliding_window": "sliding_window",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}


def header_of(folder):
    """The keys that llama.cpp's converter writes for this checkpoint."""
    config = json.loads((folder / "config.json").read_text())
    name = _ARCHITECTURES.get(config["model_type"], config["model_type"])
    rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    own = {key: config[theirs] for key, theirs in _KEYS.items() if config.get(theirs) is not None}
    own["rope.freq_base"] = float(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        own |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope["rope_type"] == "yarn":
        own["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if name == "phi3":
        own["rope.dimension_count"] = 2 * len(rope["long_factor"])
        own["rope.scaling.original_context_length"] = trained = rope["original_max_position_embeddings"]
        own["rope.scaling.attn_factor"] = math.log(own["context_length"], trained) ** 0.5
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    return {
        "general.architecture": name,
        **{f"{name}.{key}": value for key, value in own.items()},
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in SPECIAL else 1 for token in tokens],
        "tokenizer.ggml.merges": ["no merge"],
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }


def tensors_of(folder):
    """The f32 tensors that llama.cpp's converter writes, by its names."""
    header, found, stacks = header_of(folder), {}, {}
    name = header["general.architecture"]
    architecture = next(key for key, text in gguf.MODEL_ARCH_NAMES.items() if text == name)
    names = gguf.get_tensor_name_map(architecture, header[f"{name}.block_count"])
    for own, tensor in sorted(load_file(folder / "model.safetensors").items()):
        layer = "blk.{}.".format(*re.findall(r"\d+", own + "0"))
        if name in _PAIRED and re.search(r"\.[qk]_proj\.", own):
            heads = header[f"{name}.attention.head_count" + "_kv" * (".k_proj" in own)]
            tensor = tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
        if part := re.search(r"experts\.\d+\.(\w+?)(_proj)?\.", own):
            role = {"w1": "gate", "w2": "down", "w3": "up"}.get(part[1], part[1])
            stacks.setdefault(f"{layer}ffn_{role}_exps.weight", []).append(tensor)
        elif "input_linear" in own:
            found[f"{layer}ffn_gate_exps.weight"], found[f"{layer}ffn_up_exps.weight"] = tensor.chunk(2, 1)
        else:
            raised = name.startswith("gemma") and own.endswith("norm.weight")
            found[names.get_name(own, (".weight", ".bias"))] = tensor + raised
    found |= {key: torch.stack(experts) for key, experts in stacks.items()}
    return {key: tensor.contiguous().numpy() for key, tensor in found.items()}


def write(path, header, tensors, **options):
    """A tensor is an array, or blocks and their type. `split_max_tensors` makes several files."""
    writer = gguf.GGUFWriter(path, header["general.architecture"], **options)
    for key, value in header.items():
        if key != "general.architecture" and value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantized(tensors, kind):
    return {
        name: (gguf.quantize(one, TYPES[kind]), TYPES[kind]) if one.ndim > 1 else one
        for name, one in tensors.items()
    }


def random_blocks(kind, shape):
    """Blocks of any type, whose values are finite and small."""
    span, size = gguf.GGML_QUANT_SIZES[TYPES[kind]]
    drawn = np.random.default_rng(0).integers(256, size=(2000, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        sizes = np.nan_to_num(np.abs(gguf.dequantize(drawn, TYPES[kind])).max(1), nan=np.inf)
    mild = drawn[np.argsort(np.abs(np.log(sizes + 1e-30) + 2))[:20]]
    picks = np.random.default_rng(shape[0]).integers(len(mild), size=(shape[0], shape[1] // span))
    return mild[picks].reshape(shape[0], -1), TYPES[kind]


def opened(path):
    cache = path.with_name("cache")
    model = described(open_file(path, cache, print), Cluster(path), print, cache)
    return Source(model, None, cache, None)


def delivered(source, folder):
    """A folder with the files that the controller and the stages are sent."""
    folder.mkdir()
    for name, path in source.model.controller_files().items():
        shutil.copy(path, folder / name)
    for unit in source.model.units:
        with source.unit(unit, 0) as upload:
            (folder / f"{unit}.safetensors").write_bytes(upload.read(0, upload.size))
    return folder


@torch.inference_mode()
def served(arch, folder, precision, tokens=TOKENS):
    """The logits over two stages, and the first one's kernels."""
    files, cuts = sorted(folder.glob("*.safetensors")), ((0, 1), (1, arch.layers))
    first, last = (load_stage(arch, part, files, parse_precision(precision)) for part in cuts)
    x = first.forward(first.embed(tokens), first.new_cache(len(tokens)), 0)
    return last.logits(last.forward(x, last.new_cache(len(tokens)), 0)), first.kernel
