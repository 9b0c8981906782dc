"""Decoding of a lone request over two stages, with a draft model and with drafts from the text alone.

    .venv/bin/python -m benchmarks.draft [--model NAME] [--draft NAME] [--precision NAME] [--delay SECONDS]

The same stages serve both, in turns, under a controller that is started anew.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import huggingface_hub

from flodl_modules.module_utils.model.tensors import draft_prefix
from tests.runtime.rig import Rig

from .delay import Delay

QUESTIONS = ("Explain how a rainbow forms.", "Write a Python function that merges two sorted lists.")
TOKENS, TURNS = 96, 2


def download(name: str) -> tuple[Path, dict[str, object]]:
    folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))
    return folder, json.loads((folder / "config.json").read_text())


def decode(rig: Rig, question: str) -> tuple[float, list[int]]:
    """Tokens a second after the first, and the answer."""
    events = rig.client.generate(messages=[{"role": "user", "content": question}], max_tokens=TOKENS)
    next(events)
    began, tokens = time.perf_counter(), list(events)[-1]["token_ids"]
    return (len(tokens) - 1) / (time.perf_counter() - began), tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--delay", type=float, default=0, help="seconds that links add to each pass")
    options = parser.parse_args()
    (model, config), (small, small_config) = download(options.model), download(options.draft)
    layers, prefix = int(str(config["num_hidden_layers"])), draft_prefix("0" * 12)
    draft = {"name": options.draft, "prefix": prefix, "config": small_config}
    with tempfile.TemporaryDirectory() as scratch, Rig(scratch, model, [0, layers // 2, layers]) as rig:
        for file in small.glob("*.safetensors"):
            Path(scratch, prefix + file.name).symlink_to(file)
        weights = [str(file) for folder in (model, Path(scratch)) for file in folder.glob("*.safetensors")]
        link = {"address": "127.0.0.1", "port": Delay(rig.port, options.delay, 0).port}
        rig.start_stage(0, precision=options.precision)
        rig.start_stage(1, precision=options.precision, controller=link, draft=draft, weights=weights)
        answers: dict[str, list[int]] = {}
        for chosen in (None, draft) * TURNS:
            controller = rig.start_controller(draft=chosen)
            rig.serving()
            for question in QUESTIONS:
                speed, tokens = decode(rig, question)
                same = "the same" if answers.setdefault(question, tokens) == tokens else "ANOTHER"
                print(
                    f"{'draft model' if chosen else 'text alone':12}{speed:6.1f} tokens/s, {same}: {question}"
                )
            print("  accepted: {accepted} of {drafted}".format(**rig.state()["drafts"]), flush=True)
            controller.kill()


if __name__ == "__main__":
    main()
