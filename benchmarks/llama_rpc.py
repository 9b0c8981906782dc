"""Two stages of one thread each, against llama.cpp with two RPC servers of one thread each.

    .venv/bin/python -m benchmarks.llama_rpc

Needs cmake and a C++ compiler, to build llama.cpp once. The engines take turns, on the same prompts. Ours is
asked over HTTP, and streams. Exits 1 when a target is missed. docs/performance.md explains the rows.
"""

import argparse
import concurrent.futures
import contextlib
import functools
import itertools
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
import tokenizers
import torch

from flodl_modules.module_utils.model.architecture import parse_architecture
from flodl_modules.module_utils.model.memory import weight_bytes
from flodl_modules.module_utils.model.precision import parse_precision
from flodl_runtime.stage.engine import load_stage
from tests.runtime.rig import API_KEY, Rig

from . import llama_peer
from .llama_peer import Context, Peer

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PEER_TYPES = {"bf16": ["bf16"], "mxfp8": ["Q8_0"], "mxfp4": ["MXFP4", "Q4_0"]}  # its same format comes first
TEXTS = ["CONTRIBUTING.md", "SECURITY.md", "tools/perplexity/README.md"]  # of llama.cpp's source
WINDOW, WINDOWS = 512, 4
TWO_STAGES, BANDWIDTH, PERPLEXITY = 0.9, 0.75, 1.05


@dataclass(frozen=True)
class Work:
    name: str
    requests: int
    prompt: int
    new: int
    target: float
    ubatches: tuple[int, ...]  # small ones let the peer's two servers work at once

    def prompts(self, text: list[int], turn: int) -> list[list[int]]:
        """No two begin alike, so no cache is reused."""
        firsts = range(1000 + turn * self.requests, 1000 + (turn + 1) * self.requests)
        return [[first, *text[: self.prompt - 1]] for first in firsts]

    def rate(self, seconds: float) -> float:
        return self.requests * max(self.prompt, self.new) / seconds


DECODE = Work("decode", 1, 1, 64, 1.0, (512,))
WORKS = [
    DECODE,
    Work("prefill 512", 1, 512, 1, 1.2, (32, 64, 128, 512)),
    Work("8 requests", 8, 1, 64, 1.5, (4, 512)),
]
Timer = Callable[[list[list[int]], int], float]


def ask(rig: Rig, count: int, prompt: list[int]) -> None:
    body = {"model": "test", "prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    url, headers = f"http://127.0.0.1:{rig.port}/v1/completions", {"Authorization": f"Bearer {API_KEY}"}
    with urllib.request.urlopen(
        urllib.request.Request(url, json.dumps(body).encode(), headers), None, 300
    ) as answer:
        usage = json.loads(answer.read().split(b"\n\n")[-3].removeprefix(b"data:"))["usage"]
    assert (usage["completion_tokens"], usage["prompt_tokens_details"]["cached_tokens"]) == (count, 0), usage


def our_seconds(rig: Rig, prompts: list[list[int]], count: int) -> float:
    with concurrent.futures.ThreadPoolExecutor(len(prompts)) as pool:
        began = time.perf_counter()
        list(pool.map(functools.partial(ask, rig, count), prompts))
        return time.perf_counter() - began


def best_context(peer: Peer, model: object, work: Work, text: list[int]) -> tuple[dict[str, int], Context]:
    """The peer's fastest settings for this work, by a trial of each."""
    shared = [0, 1] if work.requests > 1 else [0]
    trials = []
    for flash, ubatch, unified in itertools.product([0, 1], work.ubatches, shared):
        settings = {"flash_attn_type": flash, "n_ubatch": ubatch, "kv_unified": unified}
        with contextlib.closing(Context(peer, model, work.requests, **settings)) as context:
            context.seconds([[1]] * work.requests, 2)
            seconds = min(context.seconds(work.prompts(text, 0), min(work.new, 12)) for _ in range(2))
        trials.append((seconds, settings))
    settings = min(trials, key=lambda trial: trial[0])[1]
    return settings, Context(peer, model, work.requests, **settings)


def perplexity(logits_of: Callable[[list[int]], object], text: list[int]) -> float:
    losses = []
    for start in range(0, WINDOW * WINDOWS, WINDOW):
        tokens = text[start : start + WINDOW]
        logits = torch.as_tensor(logits_of(tokens))
        losses.append(float(torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(tokens[1:]))))
    return math.exp(statistics.mean(losses))


class Contest:
    def __init__(self, scratch: Path, rounds: int) -> None:
        self.scratch, self.rounds, self.missed = scratch, rounds, []
        self.folder = Path(
            huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
        )
        self.arch = parse_architecture(json.loads((self.folder / "config.json").read_text()))
        words = "".join((llama_peer.SOURCE / name).read_text() for name in TEXTS)
        self.text = tokenizers.Tokenizer.from_file(str(self.folder / "tokenizer.json")).encode(words).ids
        llama_peer.run(
            "cc", "-O2", "-march=native", Path(__file__).with_name("bandwidth.c"), "-o", scratch / "read"
        )

    def judge(self, name: str, value: float, least: float = 0, most: float = math.inf) -> None:
        met = least <= value <= most
        self.missed += [] if met else [name]
        bound = f"at least {least}" if least else f"at most {most}"
        print(f"  => {name}: {value:.2f} ({bound}){'' if met else ' MISSED'}", flush=True)

    def race(self, peer: Peer, precision: str, perplexities: bool) -> None:
        half, layers = self.arch.layers // 2, self.arch.layers
        with contextlib.ExitStack() as stack:

            def ours(*cuts: int) -> Timer:
                rig = Rig(self.scratch / f"{precision}-{len(cuts)}", self.folder, cuts, max_requests=8)
                stack.enter_context(rig).start_controller()
                for index in range(len(cuts) - 1):
                    rig.start_stage(index, precision=precision)
                rig.serving()
                return functools.partial(our_seconds, rig)

            two = ours(0, half + 1, layers)  # the head weighs as much as some layers
            models = {
                kind: stack.enter_context(peer.model(kind, [half + 1, layers - half]))
                for kind in PEER_TYPES[precision]
            }
            for work in WORKS if precision == "bf16" else [DECODE]:
                print(f"{work.name}, {precision}, tokens a second: median (least to most)")
                timers = {"ours": two}
                for kind, model in models.items():
                    settings, context = best_context(peer, model, work, self.text)
                    stack.callback(context.close)
                    timers[f"llama.cpp RPC {kind} {settings}"] = context.seconds
                if work is DECODE:
                    alone = Context(peer, stack.enter_context(peer.model(kind, [])), 1)
                    stack.callback(alone.close)
                    timers[f"llama.cpp in one process, {kind}"] = alone.seconds
                if (work, precision) == (DECODE, "bf16"):
                    timers["ours, one stage"] = ours(0, layers)
                self._measure(work, precision, timers)
            if perplexities:
                self._perplexities(peer, precision, models)

    def _measure(self, work: Work, precision: str, timers: dict[str, Timer]) -> None:
        rates, reads = {name: [] for name in timers}, []
        for turn in range(self.rounds + 1):  # the first warms up
            for name, timer in timers.items():
                rates[name].append(
                    work.rate(timer(work.prompts(self.text, turn + 100 * WORKS.index(work)), work.new))
                )
            if work is DECODE:
                reads.append(float(subprocess.check_output(self.scratch / "read")))
        medians = {name: statistics.median(values[1:]) for name, values in rates.items()}
        for name, values in rates.items():
            print(f"  {medians[name]:7.1f} ({min(values[1:]):.1f} to {max(values[1:]):.1f})  {name}")
        ours, theirs = medians["ours"], max(rate for name, rate in medians.items() if "RPC" in name)
        self.judge(f"{work.name}, {precision}, against the peer", ours / theirs, work.target)
        if "ours, one stage" in medians:
            self.judge("two stages against one", ours / medians["ours, one stage"], TWO_STAGES)
        if reads:
            size = weight_bytes(self.arch, 0, self.arch.layers, parse_precision(precision))
            read = statistics.median(reads)
            share = ours * size / read
            print(f"  {size / 1e6:.0f} MB a token at {read / 1e9:.1f} GB/s: {share:.0%} of the limit")
            if precision == "bf16":
                self.judge("share of the bandwidth limit", share, BANDWIDTH)

    def _perplexities(self, peer: Peer, precision: str, models: dict[str, object]) -> None:
        files = sorted(self.folder.glob("*.safetensors"))
        stage = load_stage(self.arch, (0, self.arch.layers), files, parse_precision(precision))
        cache = stage.new_cache(WINDOW)
        ours = perplexity(
            lambda tokens: stage.logits(stage.forward(stage.embed(tokens), cache, 0)), self.text
        )
        print(f"perplexity, {precision}\n  {ours:7.3f}  ours, {stage.kernel}")
        theirs = []
        for kind, model in models.items():
            with contextlib.closing(Context(peer, model, 1, n_ubatch=128)) as context:
                theirs.append(perplexity(context.logits, self.text))
            print(f"  {theirs[-1]:7.3f}  llama.cpp {kind}")
        self.judge(
            f"perplexity, {precision}, against the peer's same format", ours / theirs[0], most=PERPLEXITY
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=PEER_TYPES, nargs="+", default=list(PEER_TYPES))
    parser.add_argument("--no-perplexity", action="store_true")
    options = parser.parse_args()
    llama_peer.build()
    with tempfile.TemporaryDirectory() as scratch:
        contest = Contest(Path(scratch), options.rounds)
        with Peer(contest.folder) as peer:
            for precision in options.only:
                contest.race(peer, precision, not options.no_perplexity)
    sys.exit(f"Missed: {'; '.join(contest.missed)}" if contest.missed else 0)


if __name__ == "__main__":
    main()
