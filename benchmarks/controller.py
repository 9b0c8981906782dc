"""What the controller costs for each token, with one stand-in stage that takes a fixed time for a step.

    .venv/bin/python -m benchmarks.controller

Clients stream chats over HTTP, with the real tokenizer. The stage's busy share shows whether the controller
keeps up with a GPU that is as fast. Exits 1 if it is under 95%.
"""

import argparse
import contextlib
import json
import os
import random
import selectors
import socket
import sys
import tempfile
import threading
import time
from pathlib import Path

import huggingface_hub

from flodl_runtime.links.connect import BROKEN, connect
from flodl_runtime.protocol import VERSION, Offer, Step, decode, encode
from tests.runtime.rig import API_KEY, TOKEN, Rig

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS, BUSY = 30, 0.95


def be_a_stage(rig: Rig, seconds: float, steps: list[tuple[float, float]]) -> None:
    """Answer with random tokens. Each step adds when it began and ended."""
    node = {key: rig.common[key] for key in ("cluster", "release", "context", "max_requests")}
    node |= {"version": VERSION, "instance": "one", "signature": "s1", "precision": "f32", "device": "cpu"}
    node |= {"addr": rig.addrs[0], "host": "h0", "ip": "127.0.0.1", "port": 1, "layers": [0, LAYERS]}
    with contextlib.suppress(*BROKEN), connect(("127.0.0.1", rig.port), TOKEN, node) as connection:
        offer, epoch = Offer((0, LAYERS), frozenset(), False, None, 0, "device", 0), None
        connection.send(encode("offer", offer=offer.to_json(), vitals={}))
        for message in map(decode, connection):
            if message["type"] == "assign":
                facts = {"gpus": [], "kernel": "none", "blocks": 10_000, "chunk": 2048}
                connection.send(encode("loaded", order=message["order"], **facts))
            elif message["type"] == "form":
                connection.send(encode("formed", epoch=(epoch := message["epoch"])))
            elif message["type"] == "ping":
                connection.send(encode("pong", vitals={}))
            elif message["type"] == "step":
                began, step = time.perf_counter(), Step.from_json(message["step"])
                tokens = [random.randrange(300, 40_000) for run in step.runs for _ in run.sampling]
                time.sleep(seconds)
                connection.send(encode("done", epoch=epoch, id=step.id, seconds=seconds, tokens=tokens))
                steps.append((began, time.perf_counter()))


def stream(rig: Rig, clients: int, tokens: int) -> None:
    """The clients parse nothing, so that they take little of the machine."""
    body = json.dumps({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": tokens, "stream": True})
    head = f"Host: h\r\nConnection: close\r\nAuthorization: Bearer {API_KEY}\r\nContent-Length: {len(body)}"
    with selectors.DefaultSelector() as reading:
        for _ in range(clients):
            client = socket.create_connection(("127.0.0.1", rig.port))
            client.sendall(f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
            reading.register(client, selectors.EVENT_READ, client)
        while reading.get_map():
            time.sleep(0.05)
            for key, _ in reading.select():
                if not key.data.recv(1 << 20):
                    reading.unregister(key.data)
                    key.data.close()


def cpu_seconds(rig: Rig) -> float:
    return sum(map(int, rig.controller.proc("stat").split()[13:15])) / os.sysconf("SC_CLK_TCK")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--step-ms", type=float, default=5)
    parser.add_argument("--tokens", type=int, default=600)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 32])
    options = parser.parse_args()
    model, steps, shares = Path(huggingface_hub.snapshot_download(MODEL, allow_patterns="*.json")), [], []
    with tempfile.TemporaryDirectory() as folder, Rig(folder, model, [0, LAYERS], max_requests=64) as rig:
        rig.start_controller()
        rig.state()
        threading.Thread(target=be_a_stage, args=(rig, options.step_ms / 1000, steps), daemon=True).start()
        rig.serving()
        stream(rig, 1, 5)
        for clients in options.clients:
            steps.clear()
            before = cpu_seconds(rig)
            stream(rig, clients, options.tokens)
            assert len(steps) >= options.tokens, "the requests were not answered"
            cost, seconds = cpu_seconds(rig) - before, steps[-1][1] - steps[0][0]
            shares.append(sum(ended - began for began, ended in steps) / seconds)
            print(
                f"{clients:3} clients: {clients * options.tokens / seconds:.0f} tokens a second, "
                f"stage busy {shares[-1]:.0%}, controller {cost / options.tokens * 1000:.2f} ms of CPU a step"
            )
    return int(min(shares) < BUSY)


if __name__ == "__main__":
    sys.exit(main())
