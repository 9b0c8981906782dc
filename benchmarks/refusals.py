"""A normal request beside clients that keep sending costly requests which get 400: at most twice as long.

    .venv/bin/python -m benchmarks.refusals

Two stages and a controller run on loopback. For each kind of request, its clients send it again as soon as
it is refused. Exits 1 if the normal request's mean time is over twice its mean time alone.
"""

import argparse
import collections
import contextlib
import http.client
import itertools
import json
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub

from flodl_modules.module_utils.base.proof import client_key, default_api_key
from tests.runtime.rig import TOKEN, Rig

MOST = 2.0
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HEADERS = {"Authorization": f"Bearer {default_api_key(client_key(TOKEN))}"}
PROSE = "The quick brown fox jumps over the lazy dog. "
EMPTY = {"type": "text", "text": ""}
SCHEMA = {"type": "object", "properties": {name: {"type": "string", "description": PROSE} for name in "abcd"}}
TOOLS = [{"type": "function", "function": {"name": f"tool_{n}", "parameters": SCHEMA}} for n in range(1000)]
KINDS = {  # how many clients, and what each sends
    "24 prompts of 320 kB": (24, TEXT, {"prompt": PROSE * 7100}),
    "24 prompts of 24 kB": (24, TEXT, {"prompt": PROSE * 530}),
    "6 chats of 135,000 parts": (6, CHAT, {"messages": [{"role": "user", "content": [EMPTY] * 135_000}]}),
    "6 chats of 10,000 messages": (6, CHAT, {"messages": [{"role": "user", "content": [EMPTY]}] * 10_000}),
    "6 chats with 1,000 tools": (6, CHAT, {"messages": [{"role": "user", "content": "Hi"}], "tools": TOOLS}),
    "6 prompts of 1.3 million ids": (6, TEXT, {"prompt": [5] * 1_300_000}),
    "6 bodies of nested lists": (6, TEXT, {"prompt": [[[[[[[[]]]]]]]] * 200_000}),
}
_numbers = itertools.count()


def send(port: int, path: str, body: bytes | None = None) -> tuple[int, float]:
    """The status, and the seconds until the whole reply."""
    began = time.monotonic()
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request("POST" if body else "GET", path, body, HEADERS)
        response = connection.getresponse()
        response.read()
    return response.status, time.monotonic() - began


def measure(port: int, seconds: float) -> tuple[list[float], list[float]]:
    """The times of normal requests, and of /health between them."""
    answers, healths, end = [], [], time.monotonic() + seconds
    while time.monotonic() < end:
        messages = [{"role": "user", "content": f"Story {next(_numbers)}: write about rivers."}]
        body = json.dumps({"messages": messages, "max_tokens": 16, "ignore_eos": True}).encode()
        for times, request in ((answers, (CHAT, body)), (healths, ("/health",))):
            status, took = send(port, *request)
            if status != 200:
                sys.exit(f"{request[0]} gave {status}")
            times.append(took)
    return answers, healths


@contextlib.contextmanager
def sending(port: int, clients: int, path: str, ask: dict) -> Iterator[collections.Counter]:
    """Yields the count of each status, which is complete after the block."""
    body, statuses, stop = json.dumps(ask).encode(), collections.Counter(), threading.Event()

    def client() -> None:
        while not stop.is_set():
            statuses[send(port, path, body)[0]] += 1

    threads = [threading.Thread(target=client) for _ in range(clients)]
    for thread in threads:
        thread.start()
    try:
        yield statuses
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--context", type=int, default=4096)
    parser.add_argument("--seconds", type=float, default=4, help="for each kind")
    options = parser.parse_args()
    model = Path(options.model)
    if not model.is_dir():
        patterns = ["*.json", "*.safetensors"]
        model = Path(huggingface_hub.snapshot_download(options.model, allow_patterns=patterns))
    layers, good = json.loads((model / "config.json").read_text())["num_hidden_layers"], True
    cuts = [0, layers // 2, layers]
    with tempfile.TemporaryDirectory() as folder, Rig(folder, model, cuts, context=options.context) as rig:
        rig.start(precision="bf16")
        measure(rig.port, 1)
        print(f"{'beside':<30} alone  mean ratio  worst ratio  worst /health  statuses")
        for name, kind in KINDS.items():
            alone = statistics.mean(measure(rig.port, options.seconds / 2)[0])
            with sending(rig.port, *kind) as statuses:
                answers, healths = measure(rig.port, options.seconds)
            ratio = statistics.mean(answers) / alone
            figures = f"{alone:4.2f} s {ratio:10.2f} {max(answers) / alone:12.2f} {max(healths):12.3f} s"
            print(f"{name:<30}{figures}  {dict(statuses)}", flush=True)
            good = good and ratio <= MOST and set(statuses) == {400}
        print(f"the controller's peak: {rig.controller.peak_bytes() / 1e6:.0f} MB")
    return 0 if good else 1


if __name__ == "__main__":
    sys.exit(main())
