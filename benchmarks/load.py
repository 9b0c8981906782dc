"""500 chat requests from 64 clients: each gets an answer, and memory stays flat once the KV cache is full.

    .venv/bin/python -m benchmarks.load

Two stages and a controller run on loopback, and OpenAI's client asks them. Every other request streams.
Exits 1 if a request ends in any other way, if /metrics counts differently, or if a process grows.
"""

import argparse
import asyncio
import collections
import json
import math
import random
import statistics
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import huggingface_hub
import openai
from prometheus_client.parser import text_string_to_metric_families

from flodl_deploy.config import Pipeline
from tests.runtime.rig import API_KEY, Process, Rig

CONTEXT, FILLING = 256, "/v1/completions"
GROWTH = 0.03  # of a process's resident memory, from the second fifth of the requests to the last
TOPICS = ["rivers", "cafés", "the moon", "bread", "東京", "glaciers", "chess", "bees", "trains", "jazz"]


def resident_mb(process: Process) -> float:
    return int(process.proc("status").partition("VmRSS:")[2].split()[0]) * 1024 / 1e6


async def ask(client: openai.AsyncOpenAI, number: int, tokens: int) -> str:
    """How the request ended."""
    topics = random.Random(number).sample(TOPICS, 1 + number % 4)
    messages = [{"role": "user", "content": f"Story {number}: write about {' and '.join(topics)}."}]
    asked = {"model": "test", "messages": messages, "max_tokens": tokens, "seed": number}
    try:
        if number % 2:
            options = {"stream": True, "stream_options": {"include_usage": True}}
            *_, end, last = [one async for one in await client.chat.completions.create(**asked, **options)]
        else:
            end = last = await client.chat.completions.create(**asked)
    except openai.APIError as error:
        return f"failed: {error}"
    count, reason = last.usage.completion_tokens, end.choices[0].finish_reason
    whole = count == tokens if reason == "length" else reason == "stop" and 0 < count <= tokens
    return "answered" if whole else f"cut short: {reason} after {count} tokens"


async def load(rig: Rig, options: argparse.Namespace) -> list[tuple[str, float, list[float]]]:
    """For each request as it ended: its outcome, its seconds, and every process's memory."""
    numbers, results = iter(range(options.requests)), []

    async def one_client() -> None:
        url = f"http://127.0.0.1:{rig.port}/v1"
        async with openai.AsyncOpenAI(base_url=url, api_key=API_KEY, max_retries=0) as client:
            for number in numbers:
                began = time.monotonic()
                outcome = await ask(client, number, options.tokens)
                results.append((outcome, time.monotonic() - began, list(map(resident_mb, rig.processes))))

    await asyncio.gather(*(one_client() for _ in range(options.clients)))
    return results


def fill_cache(rig: Rig) -> None:
    """A CPU commits the cache's pages as they are first used, which is no leak."""
    cache, rng = rig.state()["cache"], random.Random(0)
    for _ in range(math.ceil(cache["blocks"] * cache["block_tokens"] / CONTEXT)):
        body = json.dumps({"prompt": rng.choices(range(3, 250), k=CONTEXT - 1), "max_tokens": 1}).encode()
        url, key = f"http://127.0.0.1:{rig.port}{FILLING}", {"Authorization": f"Bearer {API_KEY}"}
        urllib.request.urlopen(urllib.request.Request(url, body, key), timeout=300).close()


def counted(rig: Rig) -> dict[str, float]:
    with urllib.request.urlopen(f"http://127.0.0.1:{rig.port}/metrics", timeout=30) as response:
        families = text_string_to_metric_families(response.read().decode())
    samples = [one for family in families for one in family.samples if one.name == "flodl_requests_total"]
    return {one.labels["outcome"]: one.value for one in samples if one.labels["route"] != FILLING}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--precision", default="bf16")
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--max-requests", type=int, default=Pipeline.max_requests)
    parser.add_argument("--tokens", type=int, default=16)
    options = parser.parse_args()
    model = Path(options.model)
    if not model.is_dir():
        model = Path(
            huggingface_hub.snapshot_download(options.model, allow_patterns=["*.json", "*.safetensors"])
        )
    layers = json.loads((model / "config.json").read_text())["num_hidden_layers"]
    cuts, settings = [0, layers // 2, layers], {"context": CONTEXT, "max_requests": options.max_requests}
    with tempfile.TemporaryDirectory() as folder, Rig(folder, model, cuts, **settings) as rig:
        rig.start(precision=options.precision)
        fill_cache(rig)
        began = time.monotonic()
        results = asyncio.run(load(rig, options))
        seconds, theirs, left = time.monotonic() - began, counted(rig), rig.state()["requests"]

    outcomes = collections.Counter(outcome for outcome, _, _ in results)
    print(f"{len(results)} requests from {options.clients} clients in {seconds:.0f} s: {dict(outcomes)}")
    print(f"/metrics counted {theirs}; {left['running']} still run and {left['waiting']} wait")
    if times := [took for outcome, took, _ in results if outcome == "answered"]:
        print(f"seconds to an answer: median {statistics.median(times):.1f}, most {max(times):.1f}")
    good = outcomes.keys() == {"answered"} and theirs == outcomes
    size = len(results) // 5
    for index, name in enumerate(["controller", "stage 1", "stage 2"]):
        fifths = [max(memory[index] for *_, memory in results[n * size :][:size]) for n in range(5)]
        growth = fifths[-1] / fifths[1] - 1
        print(f"{name:<10} MB by fifth: {' '.join(f'{mb:.1f}' for mb in fifths)}  growth {growth:+.1%}")
        good = good and growth <= GROWTH
    return 0 if good and left["running"] == left["waiting"] == 0 else 1


if __name__ == "__main__":
    sys.exit(main())
