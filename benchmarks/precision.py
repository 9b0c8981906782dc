"""Memory and perplexity of a real model at each precision, as one stage in a process of its own.

    .venv/bin/python -m benchmarks.precision

The text is the chapter "Execution model" of Python's reference, which comes with the interpreter.
Exits 1 if a peak (VmHWM, with packing while loading) passes the planner's estimate.
"""

import argparse
import json
import math
import multiprocessing
import re
import sys
from pathlib import Path
from pydoc_data.topics import topics

import huggingface_hub
from tokenizers import Tokenizer

from flodl_modules.module_utils.model.architecture import parse_architecture
from flodl_modules.module_utils.model.memory import PREFILL_CHUNK, stage_footprint, weight_bytes
from flodl_modules.module_utils.model.precision import parse_precision

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRECISIONS = "f32 f16 bf16 mixed int8 mxfp8 fp8 fp8e5m2 f7e3m3 f6e2m3 f6e3m2 f5e2m2 int4 nvfp4 mxfp4 f3e2m0"
ROWS = 16  # of logits at once


def measure(folder: Path, precision: str, tokens: list[int]) -> tuple[float, int, str]:
    """The perplexity, the peak memory, and which kernels ran."""
    import torch

    from flodl_runtime.stage.engine import load_stage

    torch.set_num_threads(1)
    arch = parse_architecture(json.loads((folder / "config.json").read_text()))
    with torch.inference_mode():
        stage = load_stage(
            arch, (0, arch.layers), sorted(folder.glob("*.safetensors")), parse_precision(precision)
        )
        cache, inputs, loss = stage.new_cache(len(tokens)), tokens[:-1], 0.0
        for at in range(0, len(inputs), PREFILL_CHUNK):
            x = stage.forward(stage.embed(inputs[at : at + PREFILL_CHUNK]), cache, at)
            wanted = torch.tensor(tokens[at + 1 : at + 1 + PREFILL_CHUNK])
            for rows, targets in zip(x.split(ROWS), wanted.split(ROWS), strict=True):
                loss += float(torch.nn.functional.cross_entropy(stage.logits(rows), targets, reduction="sum"))
    peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    return math.exp(loss / len(inputs)), peak, stage.kernel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("precisions", nargs="*", default=PRECISIONS.split())
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tokens", type=int, default=2048)
    given = parser.parse_args()
    folder = Path(huggingface_hub.snapshot_download(given.model, allow_patterns=["*.json", "*.safetensors"]))
    arch = parse_architecture(json.loads((folder / "config.json").read_text()))
    tokens = (
        Tokenizer.from_file(str(folder / "tokenizer.json")).encode(topics["execmodel"]).ids[: given.tokens]
    )
    print(f"{given.model}, {len(tokens)} tokens, Python {sys.version.split()[0]}")
    print("| Precision | Bits | Weights, MB | Peak, MB | Estimate, MB | Perplexity | Kernels |")
    over = False
    for name in given.precisions:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            perplexity, peak, kernel = pool.apply(measure, (folder, name, tokens))
        held = parse_precision(name)
        estimate = stage_footprint(
            arch, 0, arch.layers, precision=held, context=len(tokens), max_requests=1
        ).ram
        sizes = (f"{size / 1e6:.0f}" for size in (weight_bytes(arch, 0, arch.layers, held), peak, estimate))
        cells = [f"`{name}`", f"{held.bits:g}", *sizes, f"{perplexity:.2f}", kernel]
        print(f"| {' | '.join(cells)} |", flush=True)
        over |= peak > estimate
    sys.exit(over)


if __name__ == "__main__":
    main()
