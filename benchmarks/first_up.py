"""A first `up` of the README's example on two test hosts, by phase.

    sudo .venv/bin/python -m benchmarks.first_up

The test hosts and their control side have no internet, so `fetch` makes the downloads beforehand.
"""

import json
import re
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import yaml

from tests.bed import Bed
from tests.deploy.project import REPO, Project, node

# By role. Any other goes by its own name.
PHASES = {
    "cluster": "read the file, and lock",
    "probe": "probe and survey",
    "plan": "plan",
    "roster": "plan",
    "supply": "make folders, and check the cache",
    "runtime": "send wheels, and build the environment",
    "weights": "send and pack the weights",
    "agent": "stage the release, and start it",
    "verdict": "wait until a token has passed",
}

Span = tuple[float, float]


def covered(spans: Iterable[Span]) -> float:
    """The seconds in which at least one of the spans was under way."""
    total = reached = 0.0
    for start, end in sorted(spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total


def timed(project: Project, command: str) -> Span:
    start = time.time()
    project.cli(command)
    return start, time.time()


def main() -> None:
    example = yaml.safe_load(re.findall(r"```yaml\n(.*?)```", (REPO / "README.md").read_text(), re.S)[0])
    with tempfile.TemporaryDirectory() as scratch:
        cache, times = Path(scratch, "cache"), Path(scratch, "times")
        cache.mkdir()
        online = Project(Path(scratch, "fetch"), cache)
        online.write(example["pipeline"]["model"], [node("stage.invalid")])
        fetch = timed(online, "fetch")
        with Bed(len(example["pipeline"]["nodes"])) as bed:
            project = Project(Path(scratch, "lab"), cache, bed)
            project.env["ANSIBLE_CALLBACK_PLUGINS"] = str(Path(__file__).with_name("callbacks"))
            project.env |= {"TASK_TIMES": str(times), "ANSIBLE_LOCAL_TEMP": f"{scratch}/ansible"}
            shared_cores = {"OMP_WAIT_POLICY": "PASSIVE"}
            example["deploy"] = {"ssh_config": str(bed.ssh_config), "env": shared_cores}
            project.file.write_text(yaml.safe_dump(example))
            up = timed(project, "up")
        phases: dict[str, list[Span]] = defaultdict(list)
        for role, start, end in map(json.loads, times.read_text().splitlines()):
            phases[PHASES.get(role, role)].append((start, end))
    rows = {name: covered(spans) for name, spans in phases.items()}
    rows["outside any task"] = covered([up]) - covered(span for spans in phases.values() for span in spans)
    rows |= {"up in all; the hosts' phases overlap": covered([up]), "fetch, before it": covered([fetch])}
    for name, seconds in rows.items():
        print(f"{seconds:6.1f} s  {name}")


if __name__ == "__main__":
    main()
