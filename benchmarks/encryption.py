"""What encryption costs two-stage decoding: at most 3%.

    .venv/bin/python -m benchmarks.encryption

Three pipelines run on loopback and answer in turn: this tree's, a copy of it whose links drop TLS once
they have formed, and that of the last commit with no encryption at all. Exits 1 if this tree's takes over
3% longer for a token than either, by the median of the rounds.
"""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import huggingface_hub

from flodl_runtime.stage.kernels.library import choose_library

ROOT = Path(__file__).resolve().parents[1]
UNENCRYPTED = "1f53325"
MOST = 1.03
FOLDERS = ("flodl_modules", "flodl_runtime", "schemas", "tests")
COMPILED = "flodl_runtime/stage/kernels/__pycache__"
WITHOUT_TLS = """

def _without_tls(self, stream, *more, form=Link.__init__):
    form(self, stream, *more)
    stream.settimeout(LINK_TIMEOUT)
    stream.unwrap().settimeout(_LOOK_UP)


Link.__init__ = _without_tls
"""
# Runs in each tree, with that tree's rig. A line in asks for an answer; a line out is its seconds a token.
SERVE = """
import json, sys, time
from tests.runtime.rig import Rig
folder, model, cuts, stage, tokens = json.loads(sys.argv[1])
results, sys.stdout = sys.stdout, sys.stderr
with Rig(folder, model, cuts, context=256, speculation=False) as rig:
    rig.start(**stage)
    for _ in sys.stdin:
        events = rig.client.generate(prompt="1, 2, 3, 4,", max_tokens=tokens + 1)
        times = [time.perf_counter() for event in events if "token_id" in event]
        print((times[-1] - times[0]) / (len(times) - 1), file=results, flush=True)
"""


def trees(folder: Path) -> dict[str, Path]:
    choose_library()  # compiles the kernels once, for all trees
    plain, released = folder / "plain", folder / "released"
    for name in FOLDERS:
        shutil.copytree(ROOT / name, plain / name, symlinks=True)
    with (plain / "flodl_runtime/stage/links.py").open("a") as source:
        source.write(WITHOUT_TLS)
    released.mkdir()
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", UNENCRYPTED, *FOLDERS])
    subprocess.run(["tar", "-x", "-C", released], input=archive, check=True)
    if (ROOT / COMPILED).is_dir():
        shutil.copytree(ROOT / COMPILED, released / COMPILED.replace("/stage/", "/pipeline/"))
    return {"encrypted": ROOT, "links without TLS": plain, f"commit {UNENCRYPTED}": released}


@contextlib.contextmanager
def pipeline(tree: Path, *arguments: object) -> Iterator[Callable[[], float]]:
    command, env = (
        [sys.executable, "-c", SERVE, json.dumps(arguments)],
        {**os.environ, "PYTHONPATH": str(tree)},
    )
    pipe = subprocess.PIPE
    with subprocess.Popen(command, cwd=tree, env=env, stdin=pipe, stdout=pipe, text=True) as process:

        def ask() -> float:
            assert process.stdin and process.stdout
            print(file=process.stdin, flush=True)
            if not (line := process.stdout.readline()):
                sys.exit(f"The pipeline of {tree} has failed.")
            return float(line)

        yield ask


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--precision", default="bf16")
    parser.add_argument("--threads", type=int, default=1, help="of each stage")
    parser.add_argument("--tokens", type=int, default=16, help="in each round")
    parser.add_argument("--seconds", type=float, default=100, help="for all rounds")
    options = parser.parse_args()
    model = Path(options.model).resolve()
    if not model.is_dir():
        model = Path(
            huggingface_hub.snapshot_download(options.model, allow_patterns=["*.json", "*.safetensors"])
        )
    layers = json.loads((model / "config.json").read_text())["num_hidden_layers"]
    stage = {"precision": options.precision, "threads": options.threads}
    work = str(model), [0, layers // 2, layers], stage, options.tokens
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        asks = {}
        for name, tree in trees(Path(folder)).items():
            asks[name] = running.enter_context(pipeline(tree, f"{folder}/rig-{name}", *work))
            asks[name]()
        rounds: list[dict[str, float]] = []
        order, end = list(asks), time.monotonic() + options.seconds
        while time.monotonic() < end or len(rounds) < 2:
            order.append(order.pop(0))
            rounds.append({name: asks[name]() for name in order})

    print(f"{len(rounds)} rounds of {options.tokens} tokens, at {options.precision}")
    worst = 0.0
    for name in asks:
        line = f"{name:<18} {1 / statistics.median(one[name] for one in rounds):6.1f} tokens/s"
        if name != "encrypted":
            low, median, high = statistics.quantiles([one["encrypted"] / one[name] for one in rounds])
            line += f"  encrypted takes {median:.3f} times as long (quartiles {low:.3f} and {high:.3f})"
            worst = max(worst, median)
        print(line)
    return 0 if worst <= MOST else 1


if __name__ == "__main__":
    sys.exit(main())
