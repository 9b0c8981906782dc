"""What the watch for hangs costs a training step.

    .venv/bin/python -m benchmarks.watch [--ranks N] [--rounds N]

Real ranks train under DDP with the agent's hook, and print a line at each step. At the default timeout, a
look comes too seldom to show in a step's time. So spells with no look alternate with spells of many, and
the time that these lose is divided among their looks. Exits 1 if that, or a look's CPU time, comes to 1%.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from flodl_modules.module_utils.agent.output import Output
from flodl_modules.module_utils.agent.ranks import with_hook
from flodl_modules.module_utils.agent.tether import Tether
from flodl_modules.module_utils.base.commands import wait_for
from flodl_runtime.training.processes import sample
from flodl_runtime.training.progress import Progress
from flodl_runtime.training.watch import LONGEST_INTERVAL

SPELL, LOOKS = 1.5, 15
SCRIPT = """
import os, sys, torch, torch.distributed as dist
from torch import nn
rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=rank, world_size=world)
model = nn.parallel.DistributedDataParallel(nn.Sequential(*(nn.Linear(256, 256) for _ in range(6))))
optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(128, 256)
while True:
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
    print("step")
"""


def spell(steps: list[float], name: str, progress: Progress | None) -> tuple[float, float]:
    """Seconds a step, and the CPU seconds that this thread took."""
    first, began, cpu = len(steps), time.monotonic(), time.thread_time()
    for number in range(1, LOOKS + 1):
        if progress:
            found = sample(os.getpid(), name)
            assert found.ranks and all(rank.counts for rank in found.ranks), "A rank has not answered."
            progress.update(time.monotonic(), found)
            progress.look(found)
        time.sleep(max(0, began + number * SPELL / LOOKS - time.monotonic()))
    return (steps[-1] - steps[first]) / (len(steps) - first - 1), time.thread_time() - cpu


def measure(ranks: int, rounds: int) -> list[tuple[float, float, float]]:
    """For each round: a step's time without looks, its time with them, and the CPU time of one."""
    steps: list[float] = []
    output = Output(ranks, lambda rank, lines: steps.extend([time.monotonic()] * len(lines) * (rank == 0)))
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as running:
        name, own = Path(folder).name, {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        env = with_hook({**os.environ, **own, "WORLD_SIZE": str(ranks)}, Path(folder, "hook"), name, output)
        shared = running.enter_context(open(output.shared, "wb", closefd=False))
        for rank in map(str, range(ranks)):
            command = [sys.executable, "-uc", SCRIPT, f"{folder}/store"]
            ranked = {**env, "RANK": rank, "LOCAL_RANK": rank}
            running.enter_context(Tether(command, env=ranked, stdout=shared, stderr=shared))
        if not wait_for(lambda: len(steps) > 100, 120, 0.2):
            running.close()
            sys.exit(f"The ranks do not train:\n{output.close()}")
        progress, found = Progress(), []
        for _ in range(rounds):
            (plain, _), (watched, cpu) = spell(steps, name, None), spell(steps, name, progress)
            found.append((plain, watched, cpu / LOOKS))
    output.close()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    with open(os.dup(1), "w") as report, open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)  # where the ranks' lines are copied
        rounds = measure(options.ranks, options.rounds)
        plain, watched, cpu = (statistics.median(column) for column in zip(*rounds, strict=True))
        lost = statistics.median(1 - without / with_ for without, with_, _ in rounds) * SPELL / LOOKS
        often = f"with {LOOKS / SPELL:g} looks a second"
        print(f"A step takes {plain * 1e3:.2f} ms, and {watched * 1e3:.2f} ms {often}.", file=report)
        for what, seconds in (("costs the ranks", lost), ("takes the agent's CPU for", cpu)):
            share = f"{seconds / LONGEST_INTERVAL:.3%} at one in {LONGEST_INTERVAL:g} s"
            print(f"A look {what} {seconds * 1e3:.1f} ms: {share}.", file=report)
    sys.exit(max(lost, cpu) / LONGEST_INTERVAL >= 0.01)


if __name__ == "__main__":
    main()
