"""The planner's time on 126 layers over 16 and 32 nodes, as a ratio to one start of Ansible.

python -m benchmarks.planner
"""

from __future__ import annotations

import contextlib
import resource
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from flodl_modules.module_utils.base.findings import Refusal
from tests.planning.support import gpu, host, model, node, seat

SHAPE = model(126, 16384, 53248, 128, 128256, 8192, num_key_value_heads=8)  # 405 billion weights
NAMES = "abcdefghijklmnop"


def cases() -> dict[str, tuple[list[Any], dict[str, Any], dict[str, Any]]]:
    def hosts(ram: float) -> dict[str, Any]:
        trips = {
            name: {other: 0.3 + 9 * ((name < "i") != (other < "i")) for other in NAMES} for name in NAMES
        }
        return {
            n: host(ram * (1 + at % 4 / 4), speed=10 + 3 * at, rtt_ms=trips[n]) for at, n in enumerate(NAMES)
        }

    pairs = [f"{name}{number}" for name in NAMES for number in (0, 1)]
    ring = [node(f"{NAMES[at - 1]}1", role="standby", standby_for=f"{n}:9100") for at, n in enumerate(NAMES)]
    return {
        "ram_balanced, roomy": ([*NAMES], hosts(1000), {}),
        "throughput, two sites": ([*NAMES], hosts(1000), {"policy": "throughput"}),
        "latency, two sites": ([*NAMES], hosts(1000), {"optimize": "latency"}),
        "two nodes a host, tight": (pairs, hosts(48), {"policy": "auto"}),
        "the same, interleaved": (pairs[::2] + pairs[1::2], hosts(48), {"policy": "auto"}),
        "a ring of 16 standbys": ([*NAMES, *ring], hosts(95), {"policy": "auto"}),
        "a small standby": ([*NAMES[1:], node("a", role="standby", max_ram_gb=64)], hosts(100), {}),
        "two nodes of eight cards": (
            [node(name, "cuda") for name in "ab"],
            {name: host(1000, gpus=[gpu(index, 80) for index in range(8)]) for name in "ab"},
            {},
        ),
        "refused": ([*NAMES], hosts(40), {}),
        "refused, two nodes a host": (pairs, hosts(40), {}),
        "refused, a standby": ([*NAMES[1:], node("a", role="standby", max_ram_gb=40)], hosts(100), {}),
    }


def main() -> None:
    subprocess.run(
        [Path(sys.executable).with_name("ansible"), "localhost", "-m", "ping"],
        capture_output=True,
        check=True,
    )
    peer = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    print(f"ansible localhost -m ping: {peer:.2f} s of CPU")
    for name, (nodes, hosts, settings) in cases().items():
        start, stages = time.process_time(), 0
        with contextlib.suppress(Refusal):
            stages = len(seat(nodes, hosts, SHAPE, **settings).layout.stages)
        took = time.process_time() - start
        print(f"{name:28} {stages:2} stages  {took:5.2f} s  {took / peer:4.1f}x", flush=True)


if __name__ == "__main__":
    main()
