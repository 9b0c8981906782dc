"""From `fdl-deploy run` to the script's start on four test hosts, after a change of arguments or of one file.

    sudo .venv/bin/python -m benchmarks.loop

It exits 1 if the slowest rank of any round starts after over 15 s.
"""

import argparse
import re
import sys
import tempfile
import time
from pathlib import Path

import yaml

from tests.bed import Bed
from tests.deploy.project import Project

TARGET = 15.0
FILES, FILE_BYTES = 300, 10_000
TRAIN = 'import time\nfrom lab import settings\nprint("starts at", time.time(), "with", settings.LR)\n'


def seconds_to_start(project: Project, hosts: int, lr: int, *arguments: str) -> float:
    """The test hosts share this machine's clock."""
    began = time.time()
    output = project.cli("run", "--", *arguments).stdout
    starts = re.findall(rf"starts at (\S+) with {lr}$", output, re.MULTILINE)
    assert len(starts) == hosts, output
    return max(map(float, starts)) - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--cache", type=Path, help="a control node's cache that has torch already")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Bed(options.hosts) as bed:
        project = Project(Path(scratch), options.cache)
        package = project.folder / "src/lab"
        package.mkdir(parents=True)
        for number in range(FILES):
            (package / f"part{number}.py").write_text(f"# {number}\n".ljust(FILE_BYTES, "#"))
        (package / "train.py").write_text(TRAIN)
        (package / "settings.py").write_text("LR = 0")
        hosts: dict[str, object] = {host.name: {} for host in bed.hosts}
        deploy = {"workload": "torch", "ssh_config": str(bed.ssh_config), "hosts": hosts}
        join = {"source": {"from": "./src", "bin": "lab.train"}}
        project.file.write_text(yaml.safe_dump({"join": join, "deploy": deploy}))
        project.cli("fetch")
        project.bed = bed
        print(
            f"{seconds_to_start(project, len(hosts), 0):6.1f} s  the first run, with its deploy", flush=True
        )
        slowest = 0.0
        for number in range(options.rounds):
            arguments = seconds_to_start(project, len(hosts), number, "--seed", str(number))
            (package / "settings.py").write_text(f"LR = {number + 1}")
            file = seconds_to_start(project, len(hosts), number + 1, "--seed", str(number))
            print(f"{arguments:6.1f} s  new arguments\n{file:6.1f} s  one edited file", flush=True)
            slowest = max(slowest, arguments, file)
    sys.exit(slowest > TARGET)


if __name__ == "__main__":
    main()
