"""The generic family's speed on one core, as a ratio to the tuned family's on the same model.

python -m benchmarks.generic
"""

from __future__ import annotations

import time
from pathlib import Path

import huggingface_hub
import numpy as np
import torch

from flodl_deploy.supply.models.model import read_object
from flodl_modules.module_utils.model.architecture import Architecture, parse_architecture
from flodl_modules.module_utils.model.logical import PLAIN, logical_tensors
from flodl_modules.module_utils.model.precision import parse_precision
from flodl_runtime.stage.caches import passes
from flodl_runtime.stage.engine import load_stage
from flodl_runtime.stage.generic.describe import describe
from flodl_runtime.stage.layers import Span
from flodl_runtime.stage.stored import index_tensors

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = {"a prompt of 128": (1, 128, 2), "one request": (1, 1, 16), "8 requests": (8, 1, 4)}  # and their steps


@torch.inference_mode()
def rates(arch: Architecture, files: list[Path]) -> list[float]:
    """Tokens a second for each row, by this process's CPU time."""
    stage = load_stage(arch, (0, arch.layers), files, parse_precision("bf16"))
    (runner,), tables, found = passes([stage], "device", 256, 64), np.arange(64, dtype=np.int32), []
    for requests, length, steps in ROWS.values():
        began = time.process_time()
        for step in range(steps):
            spans = [Span(table, step * length, length) for table in tables.reshape(8, 8)[:requests]]
            x = runner(stage.embed([100 + at for at in range(requests * length)]), spans, range(requests))
            stage.logits(x[-requests:])
        found.append(requests * length * steps / (time.process_time() - began))
    return found


def main() -> None:
    torch.set_num_threads(1)
    folder = Path(huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))
    config, files = read_object(folder / "config.json"), [folder / "model.safetensors"]
    described = describe(config, logical_tensors(index_tensors(files), PLAIN, is_whole=True))
    for row, ours, tuned in zip(
        ROWS, rates(described, files), rates(parse_architecture(config), files), strict=True
    ):
        print(f"{row:16} generic {ours:6.1f}  tuned {tuned:6.1f} tokens/s  {ours / tuned:.2f}x")


if __name__ == "__main__":
    main()
