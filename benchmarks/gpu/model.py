"""A checkpoint with seeded weights, and its packed copies."""

import concurrent.futures
import json
import multiprocessing
import os
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from flodl_modules.module_utils.model.architecture import parse_architecture
from flodl_modules.module_utils.model.precision import parse_precision
from flodl_modules.module_utils.model.tensors import units
from flodl_runtime.stage.formats.pack import pack_file

LLAMA_3_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "eos_token_id": None,
}
SMALL = {
    **LLAMA_3_8B,
    **{"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 1024},
    **{"num_attention_heads": 4, "num_key_value_heads": 1},
}


def write(folder: Path, config: dict[str, Any], device: str) -> None:
    """One file for each unit, as a deploy leaves them. Each token is a word, so each makes an event."""
    folder.mkdir(parents=True)
    generator, index = torch.Generator(device).manual_seed(0), {}

    def seeded(shape: tuple[int, ...]) -> torch.Tensor:
        numbers = torch.randn(shape, generator=generator, device=device) * 0.02
        return (numbers + (len(shape) == 1)).bfloat16().cpu()

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        saving = []
        for unit, shapes in units(parse_architecture(config)).items():
            tensors = {name: seeded(shape) for name, shape in shapes.items()}
            saving.append(pool.submit(save_file, tensors, folder / f"{unit}.safetensors", {"format": "pt"}))
            index |= dict.fromkeys(shapes, f"{unit}.safetensors")
        for one in saving:
            one.result()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(models.BPE({f"Ġw{token}": token for token in range(config["vocab_size"])}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))


def packed(folder: Path, precision: str) -> list[str]:
    """The weight files at a precision, packed as a deploy packs them."""
    sources = sorted(folder.glob("*.safetensors"), key=lambda file: -file.stat().st_size)
    if precision == "bf16":
        return list(map(str, sources))
    (folder / precision).mkdir()
    targets = [folder / precision / source.name for source in sources]
    workers = len(os.sched_getaffinity(0))
    with concurrent.futures.ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        list(pool.map(pack_file, sources, targets, [parse_precision(precision)] * len(sources)))
    return list(map(str, targets))
