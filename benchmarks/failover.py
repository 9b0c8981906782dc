"""Seeded faults in mid-answer on test hosts: no request is lost, the pause is short, memory does not grow.

    .venv/bin/python -m benchmarks.failover

Needs root. Each fault strikes one of three stages that has a standby, at f32. The pause is the longest gap
between two tokens. Its bound is measured just before: the time to prefill a new prompt as long, plus
20 token times, plus the heartbeat limit where the node falls silent. Speculation is off, so that tokens
come evenly and an answer outlasts its fault. Exits 1 if any target is missed.
"""

import argparse
import collections
import itertools
import os
import random
import statistics
import sys
import tempfile
from pathlib import Path

from flodl_deploy.config import Pipeline
from tests.bed import Bed
from tests.deploy.project import SMOL, Project, node
from tests.deploy.standbys import FAULTS, HOSTS, Lab, deployed, pid

GROWTH = 0.03  # of a process's resident memory, from the end of the first third to the last fault
SURVIVORS = ["controller", "node-9101", "node-9102", "node-9103"]  # on h4, which is never struck
PROMPT = "Count on from one, in words, and never stop. " * 10 + "one, two, three, four, five, six,"
TOKENS = 48


def gaps(events: list[dict[str, float]]) -> list[float]:
    return [after["at"] - before["at"] for before, after in itertools.pairwise(events)]


def strike(lab: Lab, number: int, fault: str, unbroken: list[int], host: str) -> tuple[float, float]:
    """The pause, and its bound without the heartbeat."""
    lab.reset()
    fresh = lab.ask(f"{number} {PROMPT}", 8)  # its first token differs, so no cache helps
    bound = fresh[0]["at"] + 20 * statistics.median(gaps(fresh))
    begin, mend = FAULTS[fault]
    try:
        events = lab.ask(PROMPT, TOKENS, lambda: begin(lab.bed[host]))
        in_time = any(
            one["steps"] and one["role"] == "active" for one in lab.state()["stages"] if one["host"] == "h4"
        )
    finally:
        mend(lab.bed[host])
    if [event["token_id"] for event in events] != unbroken:
        sys.exit(f"fault {number}, {fault} of {host}: the answer differs from the unbroken one")
    if not in_time:
        sys.exit(f"fault {number}, {fault} of {host}, came after the answer had ended")
    return max(gaps(events)), bound


def resident_mb(lab: Lab) -> list[float]:
    host = lab.bed["h4"]
    return [int(host.run(f"ps -o rss= -p {pid(host, name)}").stdout) * 1024 / 1e6 for name in SURVIVORS]


def run(lab: Lab, count: int, rng: random.Random) -> bool:
    unbroken = [event["token_id"] for event in lab.ask(PROMPT, TOKENS)]
    pauses, early = collections.defaultdict(list), []
    for number in range(count):
        fault, host = rng.choice(list(FAULTS)), rng.choice(HOSTS)
        pause, bound = strike(lab, number, fault, unbroken, host)
        bound += Pipeline.heartbeat_timeout * (fault != "kill")
        pauses[fault].append((pause, pause / bound))
        print(f"{number + 1:3} {fault} of {host}: {pause:.2f} s, bound {bound:.2f} s", file=sys.stderr)
        if number == count // 3:
            early = resident_mb(lab)
    print(f"{count} faults, {TOKENS} tokens after {lab.prompt_tokens}: each answer is the unbroken one")
    for fault, pairs in sorted(pauses.items()):
        seconds, ratios = zip(*pairs, strict=True)
        print(
            f"{fault}, {len(pairs)} times: median pause {statistics.median(seconds):.2f} s; of the bound, "
            f"median {statistics.median(ratios):.2f} and worst {max(ratios):.2f}"
        )
    sizes = list(zip(early, resident_mb(lab), strict=True))
    for name, (before, after) in zip(SURVIVORS, sizes, strict=True):
        print(f"{name}: {before:.1f} MB after fault {count // 3 + 1}, {after:.1f} MB at the end")
    prompt = all(ratio <= 1 for pairs in pauses.values() for _, ratio in pairs)
    return prompt and all(after <= before * (1 + GROWTH) for before, after in sizes)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # the test hosts share this machine's cores
    with tempfile.TemporaryDirectory() as scratch:
        cache = Path(scratch, "cache")
        cache.mkdir()
        online = Project(Path(scratch, "fetch"), cache)
        online.write(SMOL, [node("stage.invalid")])
        online.cli("fetch")  # the test hosts and their control side have no internet
        with Bed(4) as bed, deployed(bed, Path(scratch, "lab"), cache, SMOL, speculation=False) as lab:
            return int(not run(lab, options.faults, random.Random(options.seed)))


if __name__ == "__main__":
    sys.exit(main())
