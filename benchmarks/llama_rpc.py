"""Two stages of one thread each, against llama.cpp with two RPC servers of one thread each.

    .venv/bin/python -m benchmarks.llama_rpc [--model NAME] [ROW ...]

Needs cmake and a C++ compiler, to build llama.cpp once. The engines take turns, on the same prompts. Ours is
asked over HTTP, and streams. Exits 1 when a target is missed. docs/performance.md explains the rows.
"""

import argparse
import concurrent.futures
import contextlib
import functools
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
import tokenizers
import torch

from flodl_modules.module_utils.model.architecture import parse_architecture
from flodl_modules.module_utils.model.precision import parse_precision
from flodl_runtime.stage.engine import load_stage
from tests.runtime.rig import API_KEY, Rig

from . import llama_peer
from .delay import Delay
from .llama_peer import Context, Peer

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"  # the rows' targets are for this model
OTHER_TARGET = 1.0  # for any other, in every row
PEER_TYPES = {"bf16": "bf16", "mxfp8": "Q8_0", "int4": "Q4_0", "mxfp4": "MXFP4"}
TEXTS = ["CONTRIBUTING.md", "SECURITY.md", "tools/perplexity/README.md"]  # of llama.cpp's source
WINDOW, WINDOWS = 512, 4
TWO_STAGES, BANDWIDTH = 0.9, 0.75
PERPLEXITY = {"bf16": 1.05, "mxfp8": 1.05, "int4": 1.03, "mxfp4": 1.05}
DELAY = 0.01  # seconds, each way
EDIT = """<|im_start|>user
Correct the spelling mistakes in this text. Reply with the whole text, and change nothing else.

The ferry leaves the north pier at seven each morning, and takes about fifty minutes to reach the island. \
Passengers who travel with a bicycle should arive ten minutes early, because the lower deck is closed before \
the others. Tickets are sold at the kiosk beside the harbour office, and on board for a small extra charge. \
In winter the timetable depends on the wether, so please read the notice on the gate before you set out. \
The cafe on the upper deck serves coffee, soup and sandwiches until the ship begins to turn into the bay. \
Dogs are welcome, but they must be kept on a lead at all times. If you loose something during the crossing, \
tell a member of the crew, who will keep it for you at the office until the end of the month.<|im_end|>
<|im_start|>assistant
"""


@dataclass(frozen=True)
class Row:
    title: str
    precision: str
    target: float
    requests: int = 1
    shared: int = 0  # tokens that the prompts begin with alike
    prompt: int = 1  # and those that follow
    new: int = 64
    ubatches: tuple[int, ...] = (512,)  # small ones let the peer's two servers work at once
    edits: bool = False  # the prompt is EDIT, the second stage is far, and ours may draft

    @property
    def decodes(self) -> bool:
        return self.requests == self.prompt == 1 and not self.edits

    def prompts(self, text: list[int], turn: int) -> list[list[int]]:
        """Each turn's begin with other tokens, so no cache is reused."""
        firsts = range(1000 + turn * self.requests, 1000 + (turn + 1) * self.requests)
        shared = [firsts[0], *text][: self.shared]
        return [[*shared, first, *(text if self.edits else text[: self.prompt - 1])] for first in firsts]

    def rate(self, seconds: float) -> float:
        return self.requests * max(self.prompt, self.new) / seconds


ROWS = {
    **{name: Row(f"decode, {name}", name, 1.25) for name in PEER_TYPES},
    "prefill": Row("prefill of 512 tokens", "bf16", 1.2, prompt=512, new=1, ubatches=(64, 32, 128, 512)),
    "batch": Row("8 requests", "bf16", 1.5, requests=8, ubatches=(4, 512)),
    "prefix": Row("32 requests with one prefix", "bf16", 2.0, 32, 500, 8, 32, ubatches=(16, 64)),
    "edit": Row("editing a text over a slow link", "bf16", 2.0, new=144, ubatches=(64, 512), edits=True),
}
PERPLEXITIES = {f"perplexity-{name}": name for name in PEER_TYPES}
Timer = Callable[[list[list[int]], int], float]


def ask(rig: Rig, count: int, prompt: list[int]) -> int:
    """Returns how many of the prompt's tokens were cached."""
    body = {"model": "test", "prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    url, headers = f"http://127.0.0.1:{rig.port}/v1/completions", {"Authorization": f"Bearer {API_KEY}"}
    with urllib.request.urlopen(
        urllib.request.Request(url, json.dumps(body).encode(), headers), None, 300
    ) as answer:
        usage = json.loads(answer.read().split(b"\n\n")[-3].removeprefix(b"data:"))["usage"]
    assert usage["completion_tokens"] == count, usage
    return usage["prompt_tokens_details"]["cached_tokens"]


def our_seconds(rig: Rig, shared: int, prompts: list[list[int]], count: int) -> float:
    with concurrent.futures.ThreadPoolExecutor(len(prompts)) as pool:
        began = time.perf_counter()
        cached = list(pool.map(functools.partial(ask, rig, count), prompts))
        seconds = time.perf_counter() - began
    assert min(cached) == 0 and max(cached) <= shared, cached
    return seconds


def best_settings(peer: Peer, model: object, row: Row, prompts: list[list[int]]) -> dict[str, int]:
    """The peer's fastest settings for this row, by a trial of one change at a time."""

    def seconds(settings: dict[str, int]) -> float:
        with contextlib.closing(Context(peer, model, row.requests, **settings)) as context:
            context.seconds([[token] for token in range(row.requests)], 1)
            return context.estimate(prompts, row.new)

    best = {"flash_attn_type": 0, "n_ubatch": row.ubatches[0], "kv_unified": int(row.requests > 1)}
    changes = [{"flash_attn_type": 1}, *({"n_ubatch": size} for size in row.ubatches[1:])]
    least = seconds(best)
    for change in changes + [{"kv_unified": 0}] * (row.requests > 1):
        if (taken := seconds(best | change)) < least:
            best, least = best | change, taken
    return best


def perplexity(logits_of: Callable[[list[int]], object], text: list[int]) -> float:
    losses = []
    for start in range(0, WINDOW * WINDOWS, WINDOW):
        tokens = text[start : start + WINDOW]
        logits = torch.as_tensor(logits_of(tokens))
        losses.append(float(torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(tokens[1:]))))
    return math.exp(statistics.mean(losses))


def folder_of(model: str) -> Path:
    """A checkpoint's folder, from its path or its name on the hub."""
    if Path(model).is_dir():
        return Path(model).resolve()
    return Path(huggingface_hub.snapshot_download(model, allow_patterns=["*.json", "*.safetensors"]))


class Contest:
    def __init__(self, model: str, scratch: Path, rounds: int) -> None:
        self.scratch, self.rounds, self.missed = scratch, rounds, []
        self.folder, self.is_default = folder_of(model), model == MODEL
        self.arch = parse_architecture(json.loads((self.folder / "config.json").read_text()))
        words = "".join((llama_peer.SOURCE / name).read_text() for name in TEXTS)
        tokenizer = tokenizers.Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        self.text, self.edit = tokenizer.encode(words).ids, tokenizer.encode(EDIT).ids
        self.files = sorted(self.folder.glob("*.safetensors"))
        half = self.arch.layers // 2 + 1  # the head weighs as much as some layers
        self.cuts, self.split = (0, half, self.arch.layers), [half, self.arch.layers - half]
        llama_peer.run(
            "cc", "-O2", "-march=native", Path(__file__).with_name("bandwidth.c"), "-o", scratch / "read"
        )

    def judge(self, name: str, value: float, least: float = 0, most: float = math.inf) -> None:
        met = least <= value <= most
        self.missed += [] if met else [name]
        bound = f"at least {least}" if least else f"at most {most}"
        print(f"  => {name}: {value:.2f} ({bound}){'' if met else ' MISSED'}", flush=True)

    def race(self, peer: Peer, name: str) -> None:
        row = ROWS[name]
        kind, text = PEER_TYPES[row.precision], self.edit if row.edits else self.text
        print(f"{row.title}, tokens a second: median (least to most)", flush=True)
        with contextlib.ExitStack() as stack:

            def theirs(model: object, **settings: int) -> Timer:
                return stack.enter_context(
                    contextlib.closing(Context(peer, model, row.requests, **settings))
                ).seconds

            timers = {"ours": stack.enter_context(self._ours(name, self.cuts))}
            for one in [kind, *["Q4_0"] * (name == "mxfp4")]:
                model = stack.enter_context(peer.model(one, self.split, far=row.edits))
                settings = best_settings(peer, model, row, row.prompts(text, 0))
                timers[f"llama.cpp RPC {one} {settings}"] = theirs(model, **settings)
            if row.decodes and self.is_default:
                timers[f"llama.cpp in one process, {kind}"] = theirs(
                    stack.enter_context(peer.model(kind, []))
                )
            if name == "bf16" and self.is_default:
                timers["ours, one stage"] = stack.enter_context(self._ours(name, (0, self.arch.layers)))
            self._measure(row, text, timers)

    @contextlib.contextmanager
    def _ours(self, name: str, cuts: tuple[int, ...]) -> Iterator[Timer]:
        row = ROWS[name]
        rig = Rig(self.scratch / f"{name}-{len(cuts)}", self.folder, cuts, max_requests=row.requests)
        # Stages dial each other, so the way to the far one cannot be led through a proxy. Its way back takes
        # both delays instead, which only moves all that it does 10 ms earlier.
        with rig, contextlib.closing(Delay(rig.port, 2 * DELAY, 0)) as link:
            rig.start_controller(speculation=row.edits)
            for index in range(len(cuts) - 1):
                controller = {"address": "127.0.0.1", "port": link.port if index and row.edits else rig.port}
                rig.start_stage(index, precision=row.precision, controller=controller)
            rig.serving()
            yield functools.partial(our_seconds, rig, row.shared)

    def _measure(self, row: Row, text: list[int], timers: dict[str, Timer]) -> None:
        rates, reads = {name: [] for name in timers}, []
        for timer in timers.values():  # to warm up
            timer([[token] for token in range(100, 100 + row.requests)], 4)
        for turn in range(math.ceil(self.rounds / 3) if row.shared or row.edits else self.rounds):
            for name, timer in timers.items():
                rates[name].append(row.rate(timer(row.prompts(text, turn), row.new)))
            if row.decodes and self.is_default:
                reads.append(float(subprocess.check_output(self.scratch / "read")))
        medians = {name: statistics.median(values) for name, values in rates.items()}
        for name, values in rates.items():
            print(f"  {medians[name]:7.1f} ({min(values):.1f} to {max(values):.1f})  {name}")
        ours, theirs = medians["ours"], max(rate for name, rate in medians.items() if "RPC" in name)
        target = row.target if self.is_default else OTHER_TARGET
        self.judge(f"{row.title}, against the peer", ours / theirs, target)
        if "ours, one stage" in medians:
            self.judge("two stages against one", ours / medians["ours, one stage"], TWO_STAGES)
        if reads:
            size, limit = sum(one.nbytes for one in self._stage(row.precision)._panels.values()), max(reads)
            share = ours * size / limit
            print(f"  a token reads {size / 1e6:.0f} MB: {share:.0%} of the limit, {limit / 1e9:.1f} GB/s")
            if row.precision == "bf16":
                self.judge("share of the bandwidth limit", share, BANDWIDTH)

    def _stage(self, precision: str) -> object:
        return load_stage(self.arch, (0, self.arch.layers), self.files, parse_precision(precision))

    def compare_perplexity(self, peer: Peer, precision: str) -> None:
        stage, kind = self._stage(precision), PEER_TYPES[precision]
        cache = stage.new_cache(WINDOW)
        ours = perplexity(
            lambda tokens: stage.logits(stage.forward(stage.embed(tokens), cache, 0)), self.text
        )
        with (
            peer.model(kind, self.split) as model,
            contextlib.closing(Context(peer, model, 1, n_ubatch=128)) as context,
        ):
            theirs = perplexity(context.logits, self.text)
        print(
            f"perplexity, {precision}\n  {ours:7.3f}  ours, {stage.kernel}\n  {theirs:7.3f}  llama.cpp {kind}"
        )
        self.judge(f"perplexity, {precision}, against {kind}", ours / theirs, most=PERPLEXITY[precision])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    names, usual = [*ROWS, *PERPLEXITIES], [*ROWS, "perplexity-int4"]
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(names)}\n(default: {' '.join(usual)})")
    parser.add_argument(
        "--model",
        default=MODEL,
        help=f"a name on the hub, or a folder (default: {MODEL})\n"
        f"Any other has a target of {OTHER_TARGET}, and by default the rows bf16 and prefill.",
    )
    parser.add_argument("--rounds", type=int, default=3, help="the rows prefix and edit take a third as many")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(names):
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    llama_peer.build()
    with tempfile.TemporaryDirectory() as scratch:
        contest = Contest(options.model, Path(scratch), options.rounds)
        usual = usual if contest.is_default else ["bf16", "prefill"]
        with Peer(contest.folder, DELAY) as peer:
            for name in dict.fromkeys(options.rows or usual):
                if name in ROWS:
                    contest.race(peer, name)
                else:
                    contest.compare_perplexity(peer, PERPLEXITIES[name])
    sys.exit(f"Missed: {'; '.join(contest.missed)}" if contest.missed else 0)


if __name__ == "__main__":
    main()
