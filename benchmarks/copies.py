"""Two copies of a model on two cores, against one copy on one core: requests answered in a second.

    .venv/bin/python -m benchmarks.copies

Each copy is one stage, pinned to a core. The controller and the clients run on the same cores as the copies
that they use. All requests start with one system prompt. Exits 1 below the target. Linux only.
"""

import argparse
import asyncio
import itertools
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import huggingface_hub
import openai

from tests.runtime.rig import API_KEY
from tests.runtime.team import Team

TARGET = 1.8
AT_ONCE, CLIENTS = 8, 16  # requests that a copy runs, and clients in either case
SYSTEM = {"role": "system", "content": "You write short stories for children. Keep them kind. " * 8}
_NUMBERS = itertools.count(1000)


def pin(pid: int, cores: list[int]) -> None:
    for thread in Path(f"/proc/{pid}/task").iterdir():
        os.sched_setaffinity(int(thread.name), cores)


async def rate(team: Team, name: str, requests: int, tokens: int) -> float:
    numbers = itertools.islice(_NUMBERS, requests)

    async def ask(client: openai.AsyncOpenAI) -> None:
        for number in numbers:
            messages = [SYSTEM, {"role": "user", "content": f"Write story {number}."}]
            await client.chat.completions.create(
                model=name, messages=messages, max_tokens=tokens, seed=number, extra_body={"ignore_eos": True}
            )

    url = f"http://127.0.0.1:{team.port}/v1"
    async with openai.AsyncOpenAI(base_url=url, api_key=API_KEY, max_retries=0) as client:
        began = time.monotonic()
        await asyncio.gather(*(ask(client) for _ in range(CLIENTS)))
        return requests / (time.monotonic() - began)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--precision", default="bf16")
    parser.add_argument("--requests", type=int, default=32, help="for each copy, in a round")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    model, cores = Path(options.model), sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        parser.error("it needs two cores")
    if not model.is_dir():
        model = Path(
            huggingface_hub.snapshot_download(options.model, allow_patterns=["*.json", "*.safetensors"])
        )
    ratios = []
    with tempfile.TemporaryDirectory() as folder, Team(folder, model, 2, max_requests=AT_ONCE) as team:
        release = team.activate(team.entry(0, model, "one", "two"), team.entry(1, model, "two"))
        stages = [team.start_node(index, model, precision=options.precision) for index in range(2)]
        team.all_serving(release)
        for stage, core in zip(stages, cores, strict=True):
            pin(stage.popen.pid, [core])
        asyncio.run(rate(team, "two", CLIENTS, 2))
        for _ in range(options.rounds):
            rates = []
            for copies, name in enumerate(("one", "two"), 1):
                for pid in (os.getpid(), team.controller.popen.pid):
                    pin(pid, cores[:copies])
                rates.append(asyncio.run(rate(team, name, copies * options.requests, options.tokens)))
            ratios.append(rates[1] / rates[0])
            print(f"requests a second: one copy {rates[0]:.2f}, two {rates[1]:.2f}, ratio {ratios[-1]:.2f}")
    print(f"median ratio {statistics.median(ratios):.2f}; the target is {TARGET}")
    return int(statistics.median(ratios) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
