"""Serves a seeded Llama-3-8B on one GPU through the real API, beside the card's limits and beside peers.

    python -m benchmarks.gpu

It needs no network and no Ansible, 24 GB on the card and 30 GB in TMPDIR. Drafts are off. With no card it
runs a small model on the CPU, where no target applies. Exits 1 if a figure is under its target.
"""

import argparse
import gc
import importlib.util
import sys
import tempfile
import time
from pathlib import Path

import torch

from flodl_modules.module_utils.model.architecture import parse_architecture
from flodl_modules.module_utils.model.precision import parse_precision
from flodl_runtime.stage import devices
from tests.runtime.rig import API_KEY, Rig

from . import limits, model, peers
from .client import PREFILL, PROMPT, TEAM, Client

OURS = {"bf16": ("bf16", 1), "two-stages": ("bf16", 2), "fp8": ("fp8", 1), "int4": ("int4", 1)}
COLUMNS = {
    "decode": "1 request",
    "team": f"{TEAM} at once",
    "sampled": "with top_p",
    "prefill": "prefill",
}
Figures = dict[str, dict[str, float]]


def serve(folder: Path, name: str, config: dict, device: str, tokens: int) -> dict[str, float]:
    (precision, stages), layers = OURS[name], config["num_hidden_layers"]
    weights = model.packed(folder / "model", precision)
    cuts = [layers * index // stages for index in range(stages + 1)]
    settings = {"context": PREFILL + 256, "max_requests": TEAM, "speculation": False}
    with Rig(
        folder / name, folder / "model", cuts, env={"TRITON_CACHE_DIR": str(folder / "triton")}, **settings
    ) as rig:
        began = time.monotonic()
        rig.start(device=device, precision=precision, weights=weights)
        kernels = ", ".join(stage["kernel"] for stage in rig.state()["stages"])
        print(f"{name}: started in {time.monotonic() - began:.0f} s with {kernels}", flush=True)
        client = Client(rig.port, API_KEY, config["vocab_size"], tokens)
        return {
            "decode": client.decode(),
            "team": client.decode(TEAM),
            "sampled": client.decode(TEAM, temperature=0.8, top_p=0.9),
            "prefill": client.prefill(),
        }


def report(figures: Figures, on_card: bool) -> bool:
    """Whether every target that was measured is met."""
    print(f"\n{'tokens a second':<16}", *(f"{title:>11}" for title in COLUMNS.values()))
    for name, row in figures.items():
        print(f"{name:<16}", *(f"{row[key]:>11,.0f}" if key in row else " " * 11 for key in COLUMNS))
    print(f"\n{'':<46}{'measured':>9}{'at least':>9}{'goal':>6}")
    met = True
    for title, (name, key), (base, base_key), least, goal in [
        (
            "bf16 decode, share of the bandwidth limit",
            ("bf16", "decode"),
            ("limit at bf16", "decode"),
            0.7,
            0.85,
        ),
        ("fp8 decode, against bf16", ("fp8", "decode"), ("bf16", "decode"), 1.4, 1.7),
        ("int4 decode, against bf16", ("int4", "decode"), ("bf16", "decode"), 1.8, 2.6),
        (f"{TEAM} requests at once, against one", ("bf16", "team"), ("bf16", "decode"), 20, 26),
        (
            "prefill, share of the arithmetic limit",
            ("bf16", "prefill"),
            ("limit at bf16", "prefill"),
            0.55,
            0.75,
        ),
        ("two stages, against one", ("two-stages", "decode"), ("bf16", "decode"), 0.9, 0.97),
    ]:
        if name in figures and base in figures:
            ratio = figures[name][key] / figures[base][base_key]
            missed = on_card and ratio < least
            print(f"{title:<46}{ratio:>9.2f}{least:>9}{goal:>6}", "MISSED" * missed)
            met = met and not missed
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    names = [*OURS, "transformers", *(["vllm"] if importlib.util.find_spec("vllm") else [])]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--small", action="store_true", help="a small model on the CPU, even with a card")
    options = parser.parse_args()
    on_card = torch.cuda.is_available() and not options.small
    kind = ("rocm" if torch.version.hip else "cuda") if on_card else "cpu"
    config, tokens = (model.LLAMA_3_8B, 256) if on_card else (model.SMALL, 16)
    device, arch, began = devices.choose_device(kind), parse_architecture(config), time.monotonic()

    read, computed = limits.bandwidth(device), limits.arithmetic(device)
    card = devices.gpu_name(device) if on_card else "CPU"
    print(
        f"{card}, torch {torch.__version__}: {read / 1e9:,.0f} GB/s, {computed / 1e12:,.2f} TFLOP/s",
        flush=True,
    )
    figures: Figures = {
        "limit at bf16": {
            "decode": read / limits.decode_bytes(arch, parse_precision("bf16"), PROMPT + tokens // 2),
            "prefill": PREFILL * computed / limits.prefill_operations(arch, PREFILL),
        }
    }
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        model.write(folder / "model", config, str(device))
        for name in options.only:
            gc.collect()
            devices.empty_cache(device)
            if name == "transformers":
                figures[name] = peers.in_transformers(folder / "model", device, tokens // 8)
            elif name == "vllm":
                figures[name] = peers.in_vllm(folder / "model", arch.vocab, tokens)
            else:
                figures[name] = serve(folder, name, config, kind, tokens)
    met = report(figures, on_card)
    print(f"\nIt took {time.monotonic() - began:.0f} s.", *["vLLM is not installed."] * ("vllm" not in names))
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
