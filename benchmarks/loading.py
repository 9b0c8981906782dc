"""What checking digests adds to loading a stage, from the page cache, where it weighs most.

    .venv/bin/python -m benchmarks.loading

Exits 1 if a checked load takes over 1.5 times as long as an unchecked one. The check needs a second core.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from flodl_modules.module_utils.base.ledger import DamageReports, Ledger
from flodl_modules.module_utils.model.architecture import parse_architecture
from flodl_modules.module_utils.model.precision import parse_precision
from flodl_runtime.integrity import Integrity

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGET = 1.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help=f"a checkpoint; default: {MODEL}")
    parser.add_argument("--precision", default="bf16")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    from huggingface_hub import snapshot_download

    from flodl_runtime.stage.engine import load_stage

    folder = options.folder or Path(snapshot_download(MODEL, allow_patterns=["config.json", "*.safetensors"]))
    arch = parse_architecture(json.loads((folder / "config.json").read_text()))
    files = sorted(folder.glob("*.safetensors"))
    with tempfile.TemporaryDirectory() as scratch:
        ledger = Path(scratch, "ledger.json")
        for file in files:
            Ledger(ledger).record(file)
        checks = None, Integrity((ledger,), DamageReports(Path(scratch))).checker()
        rounds = []
        for _ in range(options.rounds):
            times = []
            for check in checks:
                began = time.monotonic()
                load_stage(arch, (0, arch.layers), files, parse_precision(options.precision), check=check)
                times.append(time.monotonic() - began)
            rounds.append(times)
    plain, checked = (statistics.median(times) for times in zip(*rounds, strict=True))
    print(f"unchecked {plain:.2f} s, checked {checked:.2f} s: {checked / plain:.2f} times (target {TARGET})")
    sys.exit(int(checked > TARGET * plain))


if __name__ == "__main__":
    main()
